"""Each portable pass on imported modules."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, indrnn, indrnn_args, indrnn_scan, normal
from jax import lax
from jax.extend.mlir import serialize_portable_artifact
from jax.extend.mlir.dialects import stablehlo
from modules import batched_update, lowered, optimised, same, same_as_jax

import cliffless
from benchmarks.modules import descending_order
from benchmarks.programs import general

X, W = indrnn_args(40)


def operations(text):
    return text.count(" = stablehlo.")


@pytest.mark.parametrize(
    "fn",
    [
        indrnn,
        lambda x, w: indrnn_scan(x, w, unroll=True),
        jax.grad(lambda x, w: indrnn(x, w).sum(), (0, 1)),
        lambda x, w: jax.vmap(indrnn, (1, None))(x, w),
    ],
    ids=["python loop", "a call per step", "grad", "vmap"],
)
def test_unrolled_loops_roll(fn):
    assert same_as_jax(fn, X, W).applied("reroll")
    short, long = (optimised(lowered(fn, *indrnn_args(steps))).text for steps in (64, 192))
    assert operations(long) <= operations(short) + 4


def test_a_loop_rolls_around_operations_without_a_rule():
    def fn(x):
        h, states = x[0], []
        for row in x:
            h = jnp.fft.fft(h).real / 9 + lax.cummax(row, 1) + lax.erf(h) + row.argmax()
            states.append(h / 99)
        return jnp.stack(states)

    outcome = same_as_jax(fn, X[:16])
    assert outcome.applied("reroll")
    assert outcome.text.count("stablehlo.fft") <= 2


def steps_with(operation, count=40):
    """`operation` makes %b{t} from %a{t}, in a loop that is a compile cliff."""
    kind, lines = "tensor<f32>", []
    for t in range(count):
        lines += [
            f"%s{t} = stablehlo.sine %h{t} : {kind}",
            f"%a{t} = stablehlo.tanh %s{t} : {kind}",
        ]
        lines += [operation.replace("#t", str(t)), f"%h{t + 1} = stablehlo.add %b{t}, %w : {kind}"]
    body = "\n".join(lines)
    head = f"func.func @main(%h0: {kind}, %w: {kind}) -> {kind}"
    return f"{head} {{\n{body}\nreturn %h{count} : {kind}\n}}"


CAPTURING = """%b#t = "stablehlo.reduce"(%a#t, %w) <{dimensions = array<i64>}> ({
^bb0(%p#t: tensor<f32>, %q#t: tensor<f32>):
  %r#t = stablehlo.multiply %p#t, %s#t : tensor<f32>
  stablehlo.return %r#t : tensor<f32>
}) : (tensor<f32>, tensor<f32>) -> tensor<f32>"""


def test_a_region_keeps_what_it_captures():
    outcome = optimised(steps_with(CAPTURING))
    assert outcome.applied("reroll")
    assert outcome.text.count("stablehlo.multiply") == 1


def test_custom_calls_roll_only_if_they_are_the_same():
    call = 'stablehlo.custom_call @mine(%a#t) {has_side_effect = true, backend_config = "CONFIG"}'
    call = f"%b#t = {call} : (tensor<f32>) -> tensor<f32>"
    assert optimised(steps_with(call)).text.count("@mine") == 1
    differing = steps_with(call.replace("CONFIG", "#t"))
    assert optimised(differing).text == differing


SCORES = normal(60_000).round(1)
SCORES[::5000] = np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 0.0, -0.0, np.nan, -np.nan, -9, 9


def test_keeping_part_of_a_sort():
    module = descending_order(len(SCORES))
    assert "--keep '0[:100]'" in optimised(module).reasons("select")
    assert optimised(module).text == module
    outcome = same(module, SCORES, keep="0[:100]", part=slice(100))
    assert outcome.applied("select")
    assert f"k = {len(SCORES)}" not in outcome.text


def sort_by(
    comparator,
    element="f32",
):
    length = len(SCORES)
    values, indices, one = (
        f"tensor<{length}x{element}>",
        f"tensor<{length}xi32>",
        f"tensor<{element}>",
    )
    comparator = comparator.replace("T2", f"({one}, {one}) -> tensor<i1>").replace("T1", one)
    return f"""func.func @main(%x: {values}) -> ({values}, {indices}) {{
  %i = stablehlo.iota dim = 0 : {indices}
  %r:2 = "stablehlo.sort"(%x, %i) <{{dimension = 0 : i64, is_stable = true}}> ({{
  ^bb0(%a: {one}, %b: {one}, %j: tensor<i32>, %k: tensor<i32>):
    {comparator}
    stablehlo.return %c : tensor<i1>
  }}) : ({values}, {indices}) -> ({values}, {indices})
  return %r#0, %r#1 : {values}, {indices}
}}"""


BOTH = {"keep": ["0[:40]", "1[:40]"], "part": slice(40), "exact": True}


@pytest.mark.parametrize(
    "comparator",
    [
        "%c = stablehlo.compare LT, %a, %b, TOTALORDER : T2",
        "%c = stablehlo.compare GT, %a, %b, TOTALORDER : T2",
        "%c = stablehlo.compare LT, %b, %a, TOTALORDER : T2",
        """%p = stablehlo.abs %a : T1
        %q = stablehlo.abs %b : T1
        %c = stablehlo.compare LT, %p, %q, TOTALORDER : T2""",
        """%l = stablehlo.compare GT, %a, %b, TOTALORDER : T2
        %e = stablehlo.compare EQ, %a, %b, TOTALORDER : T2
        %m = stablehlo.compare GT, %j, %k : (tensor<i32>, tensor<i32>) -> tensor<i1>
        %t = stablehlo.and %e, %m : tensor<i1>
        %c = stablehlo.or %l, %t : tensor<i1>""",
    ],
    ids=["ascending", "descending", "swapped", "by size", "two keys"],
)
def test_the_comparator_decides_the_order(comparator):
    assert same(sort_by(comparator), SCORES, **BOTH).applied("select")


@pytest.mark.parametrize(("element", "dtype"), [("i64", np.int64), ("ui8", np.uint8)])
def test_sorts_of_whole_numbers(element, dtype):
    numbers = (normal(len(SCORES)).astype(np.float64) * 2**40).astype(np.int64).astype(dtype)
    assert same(
        sort_by("%c = stablehlo.compare GT, %a, %b : T2", element), numbers, **BOTH
    ).applied("select")
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("comparator", "cause"),
    [
        ("%c = stablehlo.compare LT, %a, %b, FLOAT : T2", "order"),
        ("%c = stablehlo.compare LE, %a, %b, TOTALORDER : T2", "order"),
        (
            "%p = stablehlo.abs %a : T1\n%c = stablehlo.compare LT, %p, %b, TOTALORDER : T2",
            "order",
        ),
    ],
)
def test_other_comparators_are_left_alone(comparator, cause):
    outcome = optimised(sort_by(comparator), keep=BOTH["keep"])
    assert cause in outcome.causes("select")
    assert not outcome.applied("select")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.argsort(x)[:50],
        lambda x: jnp.sort(x)[-3:],
        lambda x: lax.top_k(x, len(x))[1][:9],
        lambda x: jnp.lexsort((x[::-1], x))[:9],
    ],
)
def test_jaxs_own_sorts(fn):
    assert same_as_jax(fn, SCORES, exact=True).applied("select")


def test_a_sort_that_no_pass_rewrites_stays_as_it_was():
    outcome = same_as_jax(lambda x, w: (indrnn(x, w), jnp.sort(x)), X, W)
    assert outcome.applied("reroll")
    assert "bitcast" not in outcome.text


UPDATE = normal(100, 32), normal(100, 2), np.arange(-30, 70, dtype=np.int32)[:, None]


def test_batched_updates_for_a_tpu():
    assert (
        "stablehlo.scatter" not in same(batched_update(), *UPDATE, platform="tpu", exact=True).text
    )
    vmapped = jax.vmap(lambda row, block, at: lax.dynamic_update_slice(row, block, at))
    assert same_as_jax(vmapped, *UPDATE, platform="tpu", exact=True).applied("batched_slice")
    assert optimised(batched_update()).text == batched_update()


def test_a_scatter_that_may_be_partly_out_of_range_is_not_rewritten():
    outcome = optimised(batched_update("%at"), "tpu")
    assert outcome.text == batched_update("%at")
    assert "order" in outcome.causes("batched_slice")


def test_small_calls_in_a_loop_are_expanded_and_others_kept():
    def fn(*args):
        return general.kalman(*args), jnp.linalg.inv(args[1])

    outcome = same_as_jax(fn, *general.kalman_args(20))
    assert outcome.applied("small_ops")
    assert outcome.text.count("getrf") == 1


def test_stablehlos_own_linear_algebra():
    def fn(a):
        def step(m):
            root = jnp.linalg.cholesky(m @ m.T + jnp.eye(3))
            return lax.linalg.triangular_solve(root, m, lower=True, transpose_a=True)

        return lax.map(step, a)

    a = normal(9, 3, 3)
    module = jax.jit(fn).trace(a).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.cholesky" in module
    assert "stablehlo.cholesky" not in same(module, a).text


def test_export_of_a_jit_gets_the_portable_passes():
    def fn(x, w, scores):
        return indrnn(x, w), jnp.argsort(scores)[:9]

    exported = jax.export.export(cliffless.jit(fn))(X, W, SCORES)
    assert "stablehlo.while" in exported.mlir_module()
    assert "cliffless_kernel" not in exported.mlir_module()
    assert_same(exported.call(X, W, SCORES), fn(X, W, SCORES))


def test_the_round_trip_through_an_exported_function():
    exported = jax.export.export(jax.jit(indrnn))(X, W)
    text = cliffless.optimize_stablehlo(exported.mlir_module_serialized, platform="cpu")
    artifact = serialize_portable_artifact(text, stablehlo.get_current_version())
    faster = dataclasses.replace(exported, mlir_module_serialized=artifact)
    assert "stablehlo.while" in faster.mlir_module()
    assert_same(faster.call(X, W), indrnn(X, W))
