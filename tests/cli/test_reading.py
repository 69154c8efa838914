"""`opt` and `cost` have one reader: what one takes, the other does."""

import json

import jax
import pytest
from costed import layers, shaped
from typer.testing import CliRunner

import cliffless
from cliffless.cli.main import app
from cliffless.compat.lowered import bytecode_of
from cliffless.compat.modules import parse_mlir

T = "tensor<4xf32>"
DOUBLE = f"%y = stablehlo.add %x, %x : {T}"


def function(*lines, name="@main", arguments=f"%x: {T}", result=T):
    body = "\n".join(lines)
    return f"func.func {name}({arguments}) -> {result} {{\n{body}\nreturn %y : {result}\n}}\n"


def then_doubled(line):
    return function(line, f"%y = stablehlo.add %z, %z : {T}")


def calling(callee, name="@main"):
    return function(f"%y = call {callee}(%x) : ({T}) -> {T}", name=name)


def chain(length):
    links = (calling(f"@f{i + 1}", f"private @f{i}") for i in range(length))
    return calling("@f0") + "".join(links) + function(DOUBLE, name=f"private @f{length}")


def forking(depth):
    twice = "%z = call @f{0}(%x) : ({1}) -> {1}\n%y = call @f{0}(%z) : ({1}) -> {1}"
    links = (function(twice.format(i + 1, T), name=f"private @f{i}") for i in range(depth))
    return calling("@f0") + "".join(links) + function(DOUBLE, name=f"private @f{depth}")


DECLARED = f"func.func private @outside({T}) -> {T}\n"
DYNAMIC, QUANTISED = "tensor<?xf32>", "tensor<4x!quant.uniform<i8:f32, 0.5>>"

# The module, its FLOPs, and what is unknown.
TAKEN = {
    "declared function": (DECLARED + calling("@outside"), 0, ["outside"]),
    "declared main": (f"func.func private @main({T}) -> {T}", 0, ["main"]),
    "declared decomposition": (
        DECLARED
        + then_doubled(
            f'%z = stablehlo.composite "a.b" %x {{decomposition = @outside}} : ({T}) -> {T}'
        ),
        4,
        ["outside"],
    ),
    "long chain of calls": (chain(1500), 4, []),
    "calls that fork": (forking(60), 4 * 2**60, []),
    "no main": (function(DOUBLE, name="@forward"), 4, []),
    "private main": (function(DOUBLE, name="private @main"), 4, []),
    "only private functions": (
        calling("@b", "private @a") + function(DOUBLE, name="private @b"),
        4,
        [],
    ),
    "two public functions": (function(DOUBLE, name="@a") + function(DOUBLE, name="@b"), 8, []),
    "unused recursion": (function(DOUBLE) + calling("@r", "private @r"), 4, []),
    "foreign attribute": (
        function(
            f"%y = stablehlo.add %x, %x {{my.facts = [#my<known YES>]}} : {T}",
            arguments=f"%x: {T} {{my.role = #my<input>}}",
        ),
        4,
        [],
    ),
    "foreign operation": (then_doubled(f'%z = "my.op"(%x) : ({T}) -> {T}'), 4, ["my.op"]),
    "foreign type": (
        then_doubled(f'%h = "my.open"() : () -> !my.file\n%z = "my.read"(%h) : (!my.file) -> {T}'),
        4,
        ["my.open", "my.read"],
    ),
    "foreign location": (function(f'{DOUBLE} loc(fused<#my<note>>["a"])'), 0, ["main"]),
    "several blocks": (function('"my.jump"()[^next] : () -> ()\n^next:', DOUBLE), 0, ["main"]),
    "elided weights": (then_doubled(f"%z = stablehlo.constant dense_resource<w> : {T}"), 4, []),
    "dynamic shape": (
        function(DOUBLE.replace(T, DYNAMIC), arguments=f"%x: {DYNAMIC}", result=DYNAMIC),
        0,
        ["stablehlo.add"],
    ),
    "quantised": (
        function(DOUBLE.replace(T, QUANTISED), arguments=f"%x: {QUANTISED}", result=QUANTISED),
        4,
        [],
    ),
}
REFUSED = {
    "nested modules": ("module {" * 5000 + "}" * 5000, "brackets are nested deeper"),
    "nested bytecode": (
        bytecode_of(parse_mlir("module {" * 150 + "}" * 150)),
        "regions are nested",
    ),
    "nested tuples": (
        "HloModule m\nENTRY e { ROOT p = "
        + "(" * 50_000
        + "f32[]"
        + ")" * 50_000
        + " parameter(0)}",
        "brackets are nested deeper",
    ),
    "dense sizes": (
        function(
            '%y = "stablehlo.reverse"(%x) {',
            f"dimensions = dense<0> : tensor<1xi64>}} : ({T}) -> {T}",
        ),
        "line 2: this syntax is outdated: sizes and axes are now `array<i64: ...>`",
    ),
    "quoted enumeration": (
        function('%y = "stablehlo.compare"(%x, %x) {a = #stablehlo<"comparison_direction LT">}'),
        "line 2: this syntax is outdated",
    ),
    "bare func": (function(DOUBLE).removeprefix("func."), "line 1: this syntax is outdated"),
}


@pytest.fixture
def both(tmp_path):
    def run(module):
        (file := tmp_path / "model.mlir").write_bytes(
            module.encode() if type(module) is str else module
        )
        commands = ["opt", str(file), "--platform", "cpu"], ["cost", str(file), "--json"]
        return [CliRunner().invoke(app, command) for command in commands]

    return run


@pytest.mark.parametrize("name", TAKEN)
def test_what_opt_takes_cost_counts(both, name):
    module, flops, unknown = TAKEN[name]
    optimised, counted = both(module)
    assert (optimised.exit_code, optimised.stdout) == (0, module)
    cost = json.loads(counted.stdout)
    assert (cost["flops"], [each["name"] for each in cost["unknown"]]) == (flops, unknown)
    assert min(cost["bytes_accessed"], cost["peak_memory"]) >= 0


@pytest.mark.parametrize("name", REFUSED)
def test_both_refuse_in_the_same_line(both, name):
    module, words = REFUSED[name]
    optimised, counted = both(module)
    assert optimised.exit_code == counted.exit_code == 1
    assert optimised.stderr.splitlines() == counted.stderr.splitlines()[:1]
    assert words in counted.stderr


def test_another_mistake_beside_a_dense_attribute_is_not_called_outdated(both):
    _, counted = both(function("%y = stablehlo.nothing {padding = dense<0> : tensor<1xi64>}"))
    assert "outdated" not in counted.stderr
    assert "stablehlo.nothing" in counted.stderr


@pytest.mark.parametrize(
    "module", [calling("@main"), calling("@a") + calling("@b", "@a") + calling("@a", "@b")]
)
def test_recursion_has_no_cost(both, module):
    _, counted = both(module)
    (line,) = counted.stderr.splitlines()
    assert counted.exit_code == 1
    assert "calls itself" in line


@pytest.mark.parametrize(
    ("header", "kind"), [("", "HLO text"), (", is_scheduled=true", "compiled HLO")]
)
def test_opt_says_what_hlo_it_was_given(both, header, kind):
    optimised, counted = both(f"HloModule m{header}\nENTRY e {{ ROOT c = f32[] constant(1) }}")
    assert f"this is {kind}," in optimised.stderr
    assert counted.exit_code == 0


def test_sources_have_the_files_name(both, tmp_path):
    _, counted = both(function(DOUBLE))
    line = f"{tmp_path / 'model.mlir'}:2"
    assert json.loads(counted.stdout)["by_source"][line]["flops"] == 4
    assert cliffless.cost_of(tmp_path / "model.mlir").by_source[line].flops == 4
    assert cliffless.cost_of(function(DOUBLE)).by_source["<module>:2"].flops == 4


def test_an_mlir_module_is_counted_and_not_changed():
    module = parse_mlir(text := function(DOUBLE, name="@forward"))
    assert cliffless.cost_of(module).flops == 4
    assert str(module) == str(parse_mlir(text))


def test_an_export_with_a_symbolic_batch_is_a_lower_bound():
    shapes = shaped(*jax.export.symbolic_shape("batch, 8")), shaped(5, 8, 8)
    cost = cliffless.cost_of(jax.export.export(jax.jit(layers))(*shapes))
    assert "stablehlo.dot_general" in [each.name for each in cost.unknown]
    assert 0 <= cost.flops < 100
    assert any("dynamic shape" in note for note in cost.notes)
