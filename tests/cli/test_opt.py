"""`cliffless opt`: forms, `--keep`, and bad input."""

import codecs
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import normal, run_python
from modules import lowered, same
from typer.testing import CliRunner

import cliffless
from benchmarks.modules import descending_order, recurrence
from cliffless.api import limits
from cliffless.cli.main import app
from cliffless.compat.lowered import bytecode_of
from cliffless.compat.modules import parse_mlir, portable_artifact

LOOP, QUIET = recurrence(60), recurrence(2)


def opt(*arguments, source=None):
    return CliRunner().invoke(app, ["opt", *map(str, arguments), "--platform", "cpu"], input=source)


def failure(result, status=1):
    assert result.exit_code == status, result.output
    (line,) = result.stderr.splitlines()
    assert not result.stdout
    return line


def test_in_a_process_of_its_own(tmp_path):
    (tmp_path / "in.mlir").write_text(LOOP)
    done = run_python("-m", "cliffless", "opt", str(tmp_path / "in.mlir"), "--platform", "gpu")
    assert "stablehlo.while" in done.stdout
    assert "in.mlir:" in done.stderr
    assert "reroll applied" in done.stderr


@pytest.mark.parametrize(
    ("form", "encode"),
    [
        ("text", lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()),
        ("bytecode", lambda text: bytecode_of(parse_mlir(text))),
        ("vhlo", lambda text: portable_artifact(parse_mlir(text), "1.8.0")),
    ],
)
def test_writes_the_form_that_it_read(form, encode):
    assert opt("-", source=encode(QUIET)).stdout_bytes == encode(QUIET)
    written = opt("-", source=encode(LOOP)).stdout_bytes
    assert written.startswith(b"module" if form == "text" else b"ML\xefR")
    assert (b"StableHLO_v1.8.0" in written) == (form == "vhlo")
    assert "stablehlo.while" in str(parse_mlir(written))


def test_another_form_and_findings_as_json(tmp_path):
    result = opt(
        "-",
        "--format",
        "vhlo",
        "--keep",
        "0[:9]",
        "-o",
        tmp_path / "out",
        "--json",
        "-",
        source=descending_order(50_000),
    )
    assert b"StableHLO_v" in (tmp_path / "out").read_bytes()
    report = json.loads(result.stdout)
    assert report["changed"]
    assert [(f["kind"], f["applied"], f["source"]) for f in report["findings"]] == [
        ("select", True, "standard input:3")
    ]
    assert not result.stderr


def test_replaces_its_input_through_a_link_and_keeps_the_mode(tmp_path):
    file, link = tmp_path / "model.mlir", tmp_path / "link"
    file.write_text(LOOP)
    file.chmod(0o640)
    link.symlink_to(file)
    assert opt(link, "-o", link).exit_code == 0
    assert "stablehlo.while" in file.read_text()
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o640


def test_a_failure_never_damages_a_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    file = tmp_path / "model.mlir"
    file.write_text(LOOP)
    assert "keep" in failure(opt(file, "-o", file, "--keep", "7[:1]"))
    assert "would overwrite" in failure(opt(file, "--json", file), 2)
    os.link(file, tmp_path / "alias")
    assert "would overwrite" in failure(opt(file, "--json", tmp_path / "alias"), 2)
    os.unlink(tmp_path / "alias")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in failure(opt(file, "-o", file))
    assert file.read_text() == LOOP
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    "part", ["[:2]", "[1]", "[-1, ::-2]", "[..., 1:]", "[ 3:0:-1 , +2 ]", "[:99]"]
)
def test_keep_reads_as_numpy_does(part):
    x = normal(4, 5)
    same(
        lowered(lambda x: x * 2, x, donate_argnums=0),
        x,
        keep=f"0{part}",
        part=eval(f"np.s_{part}", {"np": np}),
    )


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        ("", "character 1: expected a result's number"),
        ("0[:3", "character 5: expected"),
        ("1[:3]", "1 result(s)"),
        ("0[a]", "character 3: expected a number"),
        ("0[]", "expected a number"),
        ("0[1, 2]", "too many indices"),
        ("0[8]", "8 entries"),
        ("0[::0]", "step"),
        ("0[5:2]", "keeps none"),
        ("0[__import__('os')]", "expected a number"),
    ],
)
def test_a_wrong_keep(keep, words):
    assert words in failure(opt("-", "--keep", keep, source=QUIET))


ALIASES = "".join(f'#l{i + 1} = loc("a"(#l{i}))\n' for i in range(50_000))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "empty"),
        (QUIET[:200], "line 3"),
        (QUIET.replace("stablehlo.tanh", "stablehlo.nothing"), "line 6"),
        (QUIET.replace("[1:2,", "[1:9,"), "line 7"),
        ("module {}", "no function"),
        ("hello", "line 1: expected"),
        (b"\x89PNG\xff", "byte 0"),
        ("HloModule m\nENTRY e { ROOT c = f32[] constant(1) }", "HLO text"),
        (bytecode_of(parse_mlir(QUIET))[:99], "cut short or damaged"),
        ("module {\n" * 100_000, "line 201: brackets are nested deeper"),
        ("#l0 = loc(unknown)\n" + ALIASES + QUIET, "aliases are nested deeper"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 45 else "",
)
def test_bad_input_gets_one_line(source, words):
    assert words in failure(opt("-", source=source))


def test_limits_on_size_and_on_bytecodes_nesting(monkeypatch):
    assert "regions are nested" in failure(
        opt("-", source=bytecode_of(parse_mlir("module {" * 150 + "}" * 150)))
    )
    monkeypatch.setattr(limits, "LARGEST_BYTES", 99)
    assert "larger than the limit" in failure(opt("-", source=QUIET))


def test_wrong_options(tmp_path):
    assert "No such file" in failure(opt(tmp_path / "none"))
    assert "formats are" in failure(opt("-", "--format", "pdf"), 2)
    assert "passes are" in failure(opt("-", "--disable", "all"), 2)
    with pytest.raises(ValueError, match="platforms are"):
        cliffless.optimize_stablehlo(QUIET, platform="npu")
    with pytest.raises(TypeError, match="not int"):
        cliffless.optimize_stablehlo(3, platform="cpu")


def test_findings_do_not_overwrite_the_file_on_standard_input(tmp_path):
    (file := tmp_path / "model.mlir").write_text(QUIET)
    command = [sys.executable, "-m", "cliffless", "opt", "-", "--platform", "cpu", "--json", file]
    with file.open() as source:
        assert subprocess.run(command, stdin=source, capture_output=True).returncode == 2
    assert file.read_text() == QUIET
