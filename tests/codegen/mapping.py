import jax
import numpy as np
from backends import forced

import cliffless
from cliffless.api.explain import observed
from cliffless.passes.forms import FEWEST_STEPS


def as_kernel(function):
    """An elementwise function of flat arrays, computed by a generated kernel."""

    def run(*arrays):
        size = len(arrays[0])
        rows = [np.resize(array, (FEWEST_STEPS, size // FEWEST_STEPS + 2)) for array in arrays]
        mapped = cliffless.jit(lambda *xs: jax.lax.map(lambda x: function(*x), xs))
        jitted, reports = observed(mapped)
        with forced("cpu, vectors along lanes"):
            results = jitted(*rows)
        assert [finding.applied for finding in reports[0].findings] == [True], reports[0]
        return jax.tree.map(lambda result: np.asarray(result).ravel()[:size], results)

    return run
