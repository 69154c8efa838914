"""Every scalar operation against stock JAX, to the bit, on awkward values of every type."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen.mapping import as_kernel
from helpers import assert_same, normal
from jax import lax

from cliffless.codegen.ir import BFLOAT16, BOOL, DTYPES, FLOATS, INTEGERS

pytestmark = pytest.mark.usefixtures("x64")


def awkward(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        info = jnp.finfo(dtype)
        sizes = [0, 0.5, 1, 1.5, 2.5, 0.3, 7, 127.5, 128, 255.5, 256, 2**15, 2**31, 2**32, 2**63]
        sizes += [
            2**64,
            1 + 2**-8,
            1 + 3 * 2**-8,
            float(info.max),
            float(info.tiny),
            np.inf,
            np.nan,
        ]
        return np.array([sign * float(size) for size in sizes for sign in (1, -1)], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100, info.max - 1, info.max]
    values += [-1, -2, -7, info.min + 1, info.min] if info.min else []
    return np.array(values, dtype)


def agree(functions, dtype, arity, exact=True):
    """One kernel computes them all; stock computes each alone, so that none is fused."""
    operands = np.array(list(itertools.product(awkward(dtype), repeat=arity)), dtype).T
    results = as_kernel(lambda *xs: [function(*xs) for function in functions])(*operands)
    for function, result in zip(functions, results, strict=True):
        try:
            assert_same(result, np.asarray(jax.jit(function)(*operands)), exact)
        except AssertionError as error:
            error.add_note(f"in {function}")
            raise


COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
BITWISE = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.rem]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    agree([*ARITHMETIC, *COMPARISONS], dtype, 2)
    unary = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite]
    agree([*unary, lax.square, lax.sqrt, lambda x: x / 3, lambda x: x + 0, jnp.signbit], dtype, 1)
    agree([lax.rsqrt, *(lambda x, n=n: x**n for n in (-2, 0, 1, 3, 6))], dtype, 1, exact=False)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    agree([*ARITHMETIC, *COMPARISONS, *BITWISE, *SHIFTS, jnp.floor_divide, jnp.mod], dtype, 2)
    unary = [lax.neg, lax.sign, jnp.abs, lax.bitwise_not, lax.population_count, lambda x: x**5]
    agree([*unary, lambda x: x // 7, lambda x: x % 10], dtype, 1)


def test_booleans():
    agree([*COMPARISONS, *BITWISE, jnp.add, jnp.multiply, lambda a, _: ~a], BOOL, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conversions(dtype):
    casts = [lambda x, to=to: x.astype(to) for to in DTYPES]
    same_size = [to for to in DTYPES if to.itemsize == dtype.itemsize and BOOL not in (to, dtype)]
    agree(
        [*casts, *(lambda x, to=to: lax.bitcast_convert_type(x, to) for to in same_size)], dtype, 1
    )


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.int8), BFLOAT16], ids=str)
def test_three_operands(dtype):
    def pick(which, a, b):
        return lax.select_n(which.astype(np.int32), a, b, -a)

    agree([lax.clamp, lambda c, a, b: jnp.where(c > 0, a, b), pick], dtype, 3)


def test_bfloat16_rounds_where_stock_does():
    def function(a, b, c):
        return a * b + c, (a * b).astype(np.float32), jax.nn.sigmoid(a), c / 3

    operands = normal(3, 4000, dtype=BFLOAT16)
    assert_same(as_kernel(function)(*operands), jax.jit(function)(*operands), exact=True)


def test_activations_and_their_derivatives():
    activations = [jax.nn.relu, jax.nn.softplus, jax.nn.gelu, jax.nn.silu, jax.nn.elu, jnp.tanh]
    activations += [jax.nn.leaky_relu, jax.nn.hard_tanh, jax.nn.log_sigmoid]

    def function(x):
        return [jax.jvp(activation, (x,), (x,)) for activation in activations]

    x, with_fma = 3 * normal(500), {"xla_backend_optimization_level": 3}
    assert_same(as_kernel(function)(x), jax.jit(function, compiler_options=with_fma)(x))


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no `fma`")
def test_fma():
    operands = normal(3, 100)
    assert_same(as_kernel(lax.fma)(*operands), lax.fma(*operands), exact=True)
