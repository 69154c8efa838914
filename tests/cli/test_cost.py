"""`cliffless cost`, and the modules that it and `cost_of` read."""

import gzip
import json

import jax
import pytest
from costed import layers, shaped
from typer.testing import CliRunner

import cliffless
from cliffless.cli.main import app
from cliffless.compat.lowered import bytecode_of

SHAPES, FLOPS = (shaped(8, 64), shaped(5, 64, 64)), 5 * 2 * 8 * 64 * 64


@pytest.fixture(scope="module")
def lowered():
    return jax.jit(layers).lower(*SHAPES)


@pytest.fixture
def run(tmp_path):
    def run(content, *options):
        file = tmp_path / "module"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return CliRunner().invoke(app, ["cost", str(file), *options])

    return run


FORMS = {
    "hlo": lambda lowered: lowered.compile().as_text(),
    "uncompiled hlo": lambda lowered: lowered.as_text("hlo"),
    "stablehlo": lambda lowered: lowered.as_text(debug_info=True),
    "bytecode": lambda lowered: bytecode_of(lowered.compiler_ir()),
    "artifact": lambda _: jax.export.export(jax.jit(layers))(*SHAPES).mlir_module_serialized,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_module(run, lowered, form):
    found = json.loads(run(FORMS[form](lowered), "--json", "--device", "h100").stdout)
    assert found["flops"] == pytest.approx(FLOPS, abs=20)
    assert (found["model_flops"] is None) == (form in ("hlo", "uncompiled hlo"))
    assert found["roofline"]["seconds"] > 0


def test_objects_and_paths(lowered, tmp_path):
    (tmp_path / "module.hlo").write_text(lowered.compile().as_text())
    exported = jax.export.export(jax.jit(layers))(*SHAPES)
    for program in (lowered, lowered.compile(), tmp_path / "module.hlo", exported):
        assert cliffless.cost_of(program).flops == pytest.approx(FLOPS, abs=20)
    with pytest.raises(TypeError, match=r"use `cliffless\.cost`"):
        cliffless.cost_of(layers)
    with pytest.raises(TypeError, match="use cost_of"):
        cliffless.cost("HloModule m")


@pytest.mark.parametrize("form", ["hlo", "stablehlo"])
@pytest.mark.parametrize(
    "dress",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: (
            f"I1225 dump.cc:42] *** Begin module_0001.after_optimizations.txt ***\n\n{text}"
        ),
        lambda text: f"*** Begin module_0001.txt ***\n{text}\n*** End module_0001.txt ***\n",
    ],
)
def test_line_ends_encodings_and_dump_headers(run, lowered, form, dress):
    text = FORMS[form](lowered)
    assert run(dress(text)).stdout == run(text).stdout != ""


def assert_one_line(result, expected):
    assert result.exit_code != 0
    assert isinstance(result.exception, SystemExit)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert expected in result.stderr


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "module: it is empty"),
        ("\ufeff \r\n", "it is empty"),
        ("\nimport jax\n", "line 2: expected HLO or StableHLO, and found 'import jax'"),
        (gzip.compress(b"HloModule m", mtime=0), "byte 1: this is not text"),
        ("HloModule m", "line 1"),
        ("header\nHloModule m\nENTRY e {\n  a = f32[] frobnicate()\n}", "line 4, column"),
        ("module {\n  func.func @main() {\n    nonsense\n  }\n}", "line 3, column 5"),
        ("module {}", "XLA cannot take this module"),
        (
            "HloModule m\nENTRY e {\n a = f32[] constant(1)\n b = f32[] negate(a), "
            'frontend_attributes={cliffless_cost="flops=x"}\n}',
            "is not a cost",
        ),
    ],
)
def test_a_wrong_file_gets_one_line(run, content, expected):
    assert_one_line(run(content), expected)


@pytest.mark.parametrize("form", ["hlo", "uncompiled hlo", "stablehlo", "bytecode"])
def test_a_truncated_file_gets_one_line_wherever_it_ends(run, lowered, form):
    whole = FORMS[form](lowered).rstrip()
    ends = {*range(12, len(whole) - 1, len(whole) // (8 if form == "bytecode" else 40))}
    if "hlo" in form.split():
        ends |= {i + 2 for i in range(len(whole) - 2) if whole.startswith("\n}", i)}
    for end in sorted(ends):
        assert_one_line(run(whole[:end]), "bytes" if form == "bytecode" else "line ")


def test_a_missing_file_and_wrong_options(run, lowered, tmp_path):
    assert_one_line(CliRunner().invoke(app, ["cost", str(tmp_path / "absent")]), "No such file")
    assert_one_line(CliRunner().invoke(app, ["cost", str(tmp_path)]), "directory")
    assert_one_line(run(lowered.as_text(), "--device", "z80"), "The devices are")
    assert_one_line(run(lowered.as_text(), "--target", "z80"), "The targets are")
    assert_one_line(run(lowered.as_text(), "--trips", "many"), "LOOP=COUNT")
    assert_one_line(run(lowered.as_text(), "--trips", "loop=3"), "answers to 'loop'")


def test_standard_input_and_trip_counts():
    def converge(a):
        return jax.lax.while_loop(lambda a: a[0, 0] > 1, lambda a: a @ a, a)

    text = jax.jit(converge).lower(shaped(8, 8)).compile().as_text()
    assert "lower bound" in CliRunner().invoke(app, ["cost", "-"], input=text).stdout
    result = CliRunner().invoke(app, ["cost", "-", "--json", "--trips", "10"], input=text)
    assert json.loads(result.stdout)["flops"] == 10 * 1025


def test_names_from_the_file_stay_text(run):
    call = r'custom-call(), custom_call_target="[bold]\033[2J", metadata={op_name="a\nb/c"}'
    shown = run(f"HloModule m\nENTRY e {{\n ROOT r = f32[4] {call}\n}}").stdout
    assert r"call [bold]\x1b[2J in a\nb" in shown
    assert "\x1b" not in shown
