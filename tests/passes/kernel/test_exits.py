"""Callbacks in rare branches of a kernel: Equinox's errors, prints and calls that return."""

from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ALONG_ARRAYS, ALONG_LANES, as_gpu, fires, forced, needs_gpu_backend
from helpers import assert_same, check, explained, normal
from jax import lax
from jax._src.dispatch import runtime_tokens
from jax.experimental import io_callback

import cliffless
from cliffless.passes.kernel import cpu

X = normal(30, 4)


@pytest.fixture(autouse=True)
def forget_errors():
    """JAX would raise the last one again at the next `effects_barrier`."""
    yield
    runtime_tokens.clear()


def guarded(xs, limit):
    def step(h, x):
        h = eqx.error_if(h + x, h[0] > limit, "the first grew")
        return (eqx.error_if(h, h[1] < -limit, "the second shrank"),) * 2

    return lax.scan(step, xs[0], xs)[1]


def message_of(fn, *args):
    with pytest.raises(Exception, match="_EquinoxRuntimeError") as raised:
        jax.block_until_ready(fn(*args))
    return raised.type, str(raised.value).split("_EquinoxRuntimeError: ")[-1].splitlines()[0]


def fails_like_stock(fn, *args):
    with forced(ALONG_LANES):
        assert explained(fn, *args).applied("kernel")
        ours = message_of(cliffless.jit(fn), *args)
    assert ours == message_of(jax.jit(fn), *args)
    return ours[1]


@pytest.mark.parametrize(
    "fn",
    [guarded, jax.grad(lambda *args: guarded(*args).sum()), jax.vmap(guarded, (1, None))],
    ids=["plain", "grad", "vmap"],
)
def test_checks_that_pass(fn):
    fires(ALONG_ARRAYS, fn, normal(30, 3, 4), 1e6)


@pytest.mark.parametrize(("sign", "message"), [(1, "the first grew"), (-1, "the second shrank")])
def test_the_error_is_stocks(sign, message):
    assert fails_like_stock(guarded, sign * abs(X), 5.0) == message


def test_under_vmap_the_earliest_error_of_any_member_is_raised():
    xs = np.zeros((40, 30, 4), np.float32)
    xs[0, 20:], xs[-1, 10:] = 9, -9
    assert fails_like_stock(jax.vmap(guarded, (0, None)), xs, 5.0) == "the second shrank"


def test_a_loop_that_only_the_check_would_end():
    def fn(x):
        return lax.while_loop(
            lambda x: x[0] > 0, lambda x: eqx.error_if(x + 1, x > 99, "enough"), x
        )

    assert fails_like_stock(fn, np.ones(3, np.float32)) == "enough"
    assert fails_like_stock(jax.vmap(fn), np.ones((20, 3), np.float32)) == "enough"


def test_a_check_that_all_members_share_leaves_them_lanes():
    def fn(x, limit):
        def step(i, x):
            return x / 2 + eqx.error_if(i, i > limit, "too late")

        return lax.fori_loop(0, 5000, step, x)

    assert "300 lanes" in fires(ALONG_LANES, fn, normal(300), 9999).applied("kernel")[0].detail
    assert fails_like_stock(fn, normal(300), 70) == "too late"


def test_a_check_on_a_carry_that_no_step_reads():
    def fn(xs):
        def step(_, x):
            return eqx.error_if(total := jnp.exp(x).sum(), total > 999, "it blew up"), None

        return lax.scan(step, 0.0, xs)[0]

    xs = np.zeros((9, 40), np.float32)
    xs[3] = 9
    assert fails_like_stock(fn, xs) == "it blew up"


def test_a_filtered_jit_gives_equinoxs_own_error():
    with pytest.raises(eqx.EquinoxRuntimeError, match="the first grew"):
        eqx.filter_jit(cliffless.jit(guarded))(jnp.abs(X), 5.0)


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_happen_as_often_and_in_order(ordered):
    seen = []

    def note(i, h):
        jax.debug.callback(
            lambda *values: seen.append([*map(np.sum, values)]), i, h, ordered=ordered
        )

    def fn(x):
        def step(i, h):
            lax.cond(i % 7 == 3, note, lambda *_: None, i, h)
            return h * 3 % 11

        if ordered:
            note(-1, x)
        lax.fori_loop(0, 30, step, x)
        if ordered:
            note(-2, x)

    x = np.arange(600, dtype=np.int32).reshape(200, 3)
    fires(ALONG_LANES, fn, x)
    jax.effects_barrier()
    assert len(seen) == 2 * (4 + 2 * ordered)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_a_print(capsys):
    def step(i, x):
        lax.cond(i == 11, lambda: jax.debug.print("at {}: {}", i, x), lambda: None)
        return x + 2

    fires(ALONG_ARRAYS, lambda x: lax.fori_loop(0, 20, step, x), 1)
    jax.effects_barrier()
    assert capsys.readouterr().out == "at 11: 23\n" * 2


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64, bool, np.int8])
@pytest.mark.parametrize("call", [jax.pure_callback, io_callback])
def test_a_callback_that_returns(call, dtype):
    def turned(h):
        return call(lambda h, _: np.roll(h, 1, 0), jax.ShapeDtypeStruct(h.shape, h.dtype), h, h[:0])

    def step(h, i):
        return (lax.cond(i % 5 == 0, turned, lambda h: h[:, ::-1], h),) * 2

    fires(
        ALONG_LANES, lambda h: lax.scan(step, h, jnp.arange(12)), (9 * normal(20, 3)).astype(dtype)
    )


def test_each_device_calls_back_inside_shard_map():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    fn = jax.shard_map(
        lambda xs: guarded(xs, 5.0),
        mesh=mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
        check_vma=False,
    )
    fires(ALONG_ARRAYS, fn, X / 99)
    assert fails_like_stock(fn, abs(X)) == "the first grew"


def test_a_callback_at_every_step_is_declined():
    def step(h, x):
        return jax.pure_callback(np.sin, h, h + x), None

    outcome = check(lambda xs: lax.scan(step, xs[0], xs), X)
    assert outcome.causes("kernel") == {"primitive"}
    assert "`cond`" in outcome.reasons("kernel")


@needs_gpu_backend
def test_a_gpu_kernel_cannot_call_back():
    with as_gpu():
        assert explained(guarded, X, 5.0).causes("kernel") == {"primitive"}


def test_the_result_is_still_right_after_an_error():
    fn = cliffless.jit(guarded)
    message_of(fn, abs(X), 5.0)
    assert_same(fn(X, 1e6), guarded(X, 1e6))


def test_a_kernel_with_ordered_effects_inside_a_loop_of_xlas(capsys):
    def inner(i, x):
        lax.cond(i == 5, lambda: jax.debug.print("{}", x, ordered=True), lambda: None)
        return x + 1

    def outer(_, x):
        jax.debug.print("round", ordered=True)
        return lax.fori_loop(0, 10, inner, x)

    with forced(ALONG_ARRAYS), mock.patch.object(cpu, "_SECONDS_IN_A_LOOP", 0):
        assert check(lambda x: lax.fori_loop(0, 9, outer, x), 0).applied("kernel")
    jax.effects_barrier()
    assert capsys.readouterr().out == "".join(f"round\n{10 * i + 5}\n" for i in range(9)) * 2
