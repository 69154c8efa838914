"""Imports run one way, and private JAX modules stay in `compat`."""

import ast

import pytest
from helpers import ROOT

pytestmark = pytest.mark.any_jax
PACKAGE = ROOT / "src" / "cliffless"
LAYERS = ["compat", "jaxpr", "counting", "perf", "profiling", "decompositions", "codegen", "passes"]
LAYERS += ["stablehlo", "report", "api", "cli"]


def imports():
    """(layer, file, imported module) for the whole package."""
    for file in PACKAGE.glob("*/**/*.py"):
        layer = file.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, file.name, prefix + alias.name) for alias in node.names)


def test_each_layer_imports_only_from_those_below():
    inside = [entry for entry in imports() if entry[2].startswith("cliffless.")]
    assert inside
    assert [e for e in inside if LAYERS.index(e[2].split(".")[1]) > LAYERS.index(e[0])] == []


def test_only_compat_imports_private_jax():
    assert {layer for layer, _, module in imports() if module.startswith("jax._src")} == {"compat"}
