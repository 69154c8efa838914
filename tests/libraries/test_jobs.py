"""A small job in each library: its hot loop is one kernel, and gives stock's values."""

import jax
import pytest
from backends import whatever_xla_takes

import cliffless
from benchmarks.jobs import JOBS
from cliffless.api.differences import differences
from cliffless.api.explain import observed

# With few episodes, narrow vectors do better inside one lane.
IN_LANES = {"diffrax_ensemble": 19, "diffrax_sde": 16, "optimistix_fit": 9, "gymnax_rollouts": 128}


@pytest.mark.parametrize("name", JOBS)
def test_a_job(name, x64):
    fn, args = JOBS[name].build(JOBS[name].small)
    jitted, reports = observed(cliffless.jit(fn))
    with whatever_xla_takes():
        ours = jitted(*args)
    assert not any(each.mismatches for each in differences(jax.jit(fn)(*args), ours, rtol=1e-6))
    loops = [finding for finding in reports[-1].findings if finding.kind == "kernel"]
    assert {finding.cause for finding in loops} - {"too_small"} == {""}, loops
    if name in IN_LANES:
        assert any(f"over {IN_LANES[name]} lanes" in finding.detail for finding in loops)
