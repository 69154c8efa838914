import re
from importlib import metadata

import pytest
from typer.testing import CliRunner

from cliffless.cli.main import app


def test_the_version(monkeypatch):
    monkeypatch.setenv("CLIFFLESS", "nonsense")
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.stdout.startswith(f"cliffless {metadata.version('cliffless')} (JAX ")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ([], "--version"),
        (["run"], "--disable PASS"),
        (["opt"], "--platform NAME"),
        (["cost"], "FILE is HLO or StableHLO"),
        (["demo"], "--steps N"),
    ],
)
def test_help_shows_flags_and_names_and_no_types(command, shown):
    text = CliRunner().invoke(app, [*command, "--help"]).stdout
    assert shown in text
    assert not re.search(r"<[a-z]|\b(TEXT|INTEGER)\b", text)
