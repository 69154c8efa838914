import re

import pytest
from typer.testing import CliRunner

from cliffless.cli.main import app

pytestmark = pytest.mark.any_jax


def test_demo_measures_each_example_and_shows_progress():
    result = CliRunner().invoke(app, ["demo", "--steps", "20"])
    assert result.exit_code == 0, result.output
    for text in ("first call", "run time", "jax.jit: compiling", "CPU kernel"):
        assert result.output.count(text) == 4
    differences = re.findall(r"largest difference: (\S+)", result.output)
    assert len(differences) == 4
    assert max(map(float, differences)) < 1e-5


def test_bad_input_names_its_cause(monkeypatch):
    result = CliRunner().invoke(app, ["demo", "--steps", "0"])
    assert result.exit_code == 2
    assert "steps" in result.output
    monkeypatch.setenv("CLIFFLESS", "maybe")
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 2
    assert "CLIFFLESS='maybe'" in result.output
