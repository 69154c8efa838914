"""No pass depends on the user's settings. `conftest` runs the other tests under strict ones too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, indrnn, normal


def filtered(matrices):
    def step(x, a):
        x = jnp.linalg.solve(a @ a.T + jnp.eye(3), x)
        return x, x

    return jax.lax.scan(step, matrices[0, 0], matrices)[1]


@pytest.mark.parametrize(
    ("kind", "fn", "args"),
    [
        (
            "select",
            lambda x, q: jnp.quantile(x, q, axis=1),
            (normal(4, 5000), np.float32([0.1, 0.6])),
        ),
        ("reroll", jax.grad(lambda x, w: indrnn(x, w).sum()), (normal(24, 8), normal(8))),
        ("kernel", filtered, (normal(12, 3, 3),)),
    ],
)
def test_strict_promotion(kind, fn, args):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert check(fn, *args).applied(kind)
