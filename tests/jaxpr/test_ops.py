"""The table of primitives, and what happens to one that it lacks."""

import re
from typing import get_args

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from helpers import ROOT, check, normal

from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.support import SUPPORTED
from cliffless.codegen.region import Region
from cliffless.decompositions import restatements
from cliffless.jaxpr import ops
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Cause

mirror_p = jax.extend.core.Primitive("mirror")
mirror_p.def_abstract_eval(lambda x: x)
mirror_rule = jax.interpreters.mlir.lower_fun(lambda x: x[::-1], multiple_results=False)
jax.interpreters.mlir.register_lowering(mirror_p, lambda *args: mirror_rule(*args))


def scanning(function):
    return lambda xs: jax.lax.scan(lambda h, x: (function(h) / 2 + x, None), xs[0], xs)[0]


def test_a_primitive_without_an_entry_is_named_and_left_to_xla():
    outcome = check(scanning(mirror_p.bind), normal(9, 16))
    assert outcome.causes("kernel") == {"primitive"}
    assert "`mirror`" in outcome.reasons("kernel")


def test_a_primitive_without_an_entry_ties_its_lanes_together():
    loop = jax.make_jaxpr(scanning(jnp.negative))(normal(9, 16)).eqns[-1]
    body, _ = opened(Region.of([loop]), Context())
    assert [lane.extent for lane in Lanes(body).axes] == [16]
    body.loop.body.nodes[0] = body.loop.body.nodes[0].replace(primitive=mirror_p)
    assert Lanes(body).axes == ()


def test_one_restatement_brings_a_primitive_to_kernels(monkeypatch):
    monkeypatch.setitem(restatements.FUNCTIONS, "mirror", lambda x: [x[::-1]])
    assert check(scanning(mirror_p.bind), normal(9, 16)).applied("kernel")


def listed(page, heading):
    section = (ROOT / "docs" / page).read_text("utf-8").split(f" {heading}\n")[1].split("\n#")[0]
    return [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| ")]


@pytest.mark.any_jax
def test_the_manual_lists_exactly_the_primitives_that_kernels_support():
    rows = listed("kernels.md", "Supported primitives")
    assert {name for _, names, _ in rows for name in re.findall(r"`(.*?)`", names)} == SUPPORTED
    assert ops.OPS.keys() >= SUPPORTED


@pytest.mark.any_jax
def test_the_manual_lists_every_cause():
    causes = [
        c for first, _ in listed("reports.md", "Causes") for c in re.findall(r"`(.*?)`", first)
    ]
    assert sorted(causes) == sorted(get_args(Cause))
