"""Reports whose names and source text try to be markup."""

import runpy

from helpers import indrnn_args, normal

import cliffless

MARKUP = "\"'><img src=x onerror=alert(1)></style></title><script>alert(2)</script>{{ 7 * 7 }}"
_SOURCE = f"""
import jax, jax.numpy as jnp

def model(x, w):
    h = jax.lax.scan(lambda h, row: (jnp.tanh(row + w * h),) * 2, x[0], x)[1]  # {MARKUP}
    with jax.named_scope({MARKUP!r}):
        y = h.reshape(-1, 64) @ jnp.outer(w, w)
    return jnp.sort(y.ravel())

model.__name__ = {MARKUP + chr(27)!r}
"""
_SLOW = f"""
import jax.numpy as jnp

def model(x):
    y = x @ x.T
    values = jnp.linalg.svd(y.reshape(-1, 4, 4), compute_uv=False)  # {MARKUP}
    return jnp.searchsorted(x[0], values)

model.__name__ = {MARKUP + chr(27)!r}
"""


def _defined(folder, source):
    file = folder / "<b onclick=alert(3)>.py"
    file.write_text(source)
    return runpy.run_path(str(file))["model"]


def verified(folder):
    return cliffless.verify(_defined(folder, _SOURCE), seconds=0)(*indrnn_args(64, (16, 64)))


def profiled(folder):
    return cliffless.profile(_defined(folder, _SLOW), seconds=0)(normal(256, 256))
