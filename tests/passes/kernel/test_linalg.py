"""Small factorisations and solves, in kernels and in XLA's own loops."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, GPU, fires, on_the_host, whatever_xla_takes
from helpers import check, normal
from jax import lax
from jax.lax import linalg

pytestmark = pytest.mark.on_device

FORMS = [*CPU[:1], *GPU, *["xla"] * bool(CPU)]


def mapped(form, step, *sequences):
    def loop(*rows):
        return lax.map(lambda row: step(*row), rows)

    if form == "xla":
        outcome = check(loop, *sequences, disable=["kernel"])
    else:
        outcome = fires(form, loop, *sequences)
    assert outcome.applied("small_ops")
    assert not re.search("lapack|cusolver|triangular_solve", outcome.lowered.as_text())


def regular(side, dtype=np.float32):
    """Well conditioned, and in need of pivoting."""
    a = normal(8, side, side) / side + 2 * np.eye(side)[::-1]
    return (a + 0.2j * a.mT if np.dtype(dtype).kind == "c" else a).astype(dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("side", "dtype"), [(1, np.float32), (3, np.float64), (4, np.float32), (2, np.complex64)]
)
def test_regular_matrices(form, side, dtype, x64):
    def step(a, b):
        root = jnp.linalg.cholesky(a @ a.conj().T)
        return linalg.lu(a), jnp.linalg.solve(a, b), jnp.linalg.inv(a), jnp.linalg.det(a), root

    mapped(form, step, regular(side, dtype), normal(8, side, dtype=dtype))


@pytest.mark.parametrize("form", FORMS[:-1] if CPU else FORMS)
def test_larger_and_oblong_matrices(form):
    mapped(
        form, lambda a: (linalg.lu(a[:, :3]), linalg.lu(a[:2]), jnp.linalg.slogdet(a)), regular(7)
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("left_side", [True, False])
def test_triangular_solves(form, left_side):
    def step(a, b):
        options = [
            {},
            {"lower": True, "transpose_a": True},
            {"unit_diagonal": True},
            {"lower": True, "conjugate_a": True},
        ]
        return [
            linalg.triangular_solve(a, b if left_side else b.T, left_side=left_side, **o)
            for o in options
        ]

    mapped(form, step, regular(3, np.complex64)[:, ::-1], normal(8, 3, 2, dtype=np.complex64))


HOPELESS = np.array(
    [
        np.zeros((3, 3)),
        np.ones((3, 3)),
        [[1, 2, 4], [2, 4, 8], [1, 0, 1]],
        [[0, 1, 2], [0, 4, 1], [0, 2, 2]],
        np.diag([1, -1, 1]),
        np.diag([4, 1, 0]),
        -np.eye(3),
        [[1, 2, 0], [2, 1, 0], [0, 0, 1]],
    ],
    np.float32,
)


@pytest.mark.skipif(not CPU, reason="cuSOLVER orders the work otherwise, so other entries overflow")
@pytest.mark.parametrize("form", FORMS)
def test_singular_and_indefinite_matrices_give_stocks_nans_and_infinities(form):
    def step(a):
        b = jnp.array([1.0, 2.0, 4.0])
        solved = jax.scipy.linalg.solve_triangular(a, b)
        return (
            linalg.lu(a),
            jnp.linalg.solve(a, b),
            jnp.linalg.inv(a),
            jnp.linalg.cholesky(a),
            solved,
        )

    mapped(form, step, HOPELESS)


@pytest.mark.parametrize("form", FORMS)
def test_under_grad_and_vmap(form):
    def loss(a, b):
        return (jnp.linalg.solve(a, b) ** 2).sum() + jnp.linalg.cholesky(a @ a.T).sum()

    mapped(form, jax.vmap(jax.grad(loss, (0, 1)), (None, 0)), regular(2), normal(8, 3, 2))


@on_the_host
def test_a_large_matrix_that_meets_one_vector_is_not_copied():
    def iterate(a, x):
        return jax.lax.scan(lambda x, _: (jnp.tanh(a @ x), None), x, length=9)[0]

    a = normal(200, 200) / 20
    with whatever_xla_takes():
        outcome = check(iterate, a, normal(200))
    assert outcome.applied("kernel")
    assert outcome.temporary_bytes < a.nbytes / 4


@on_the_host
def test_gmres_reads_its_basis_by_rows_in_an_inner_while():
    def solve(a, b):
        return jax.scipy.sparse.linalg.gmres(a, b, restart=16, maxiter=1)[0]

    a = normal(40, 40) / 40 + jnp.eye(40)
    assert check(solve, a, normal(40)).applied("kernel")
