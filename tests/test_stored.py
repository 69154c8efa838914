"""What the first release wrote is still read, and still written. The samples never change."""

import json

import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT

import cliffless
from cliffless.report import page

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(("trips", "flops"), [(None, 1512), (10, 1800)])
def test_the_cost_attribute(trips, flops):
    cost = cliffless.cost_of(STORED / "cost_attribute.mlir", trip_counts=trips)
    assert (cost.flops, cost.transcendentals, cost.bytes_accessed) == (flops, 496, 2308)
    loops = [(each.source, each.per_iteration.flops) for each in cost.unknown]
    assert loops == ([] if trips else [("model.py:10", 32)])


def keys_of(value, path=""):
    """At every depth, without the names of a breakdown's rows."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if not isinstance(value, dict):
        return {path}
    is_breakdown = path.rpartition(".")[2].startswith("by_")
    inner = ((f"{path}.{'row' if is_breakdown else key}", item) for key, item in value.items())
    return {key for name, item in inner for key in keys_of(item, name)}


def test_a_report_of_version_1(tmp_path):
    def fn(x):
        return jax.lax.while_loop(lambda h: h.sum() > 1, lambda h: h * 0.5, x)

    stored = json.loads((STORED / "report_version_1.json").read_text())
    current = cliffless.verify(fn, seconds=0)(jnp.ones(16)).report.to_dict()
    assert current["version"] == stored["version"]
    assert keys_of(stored) - {".programs.cost"} <= keys_of(current)
    assert {finding["cause"] for finding in current["findings"]} == {""}
    assert "30 steps over 16 lanes" in page.fragment(stored)
