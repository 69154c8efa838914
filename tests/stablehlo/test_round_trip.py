"""Importing a module and writing it out again changes nothing that matters."""

import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import indrnn, indrnn_args, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.extend.mlir import ir
from jax.sharding import NamedSharding, PartitionSpec
from modules import lowered, optimised, same

import cliffless
from benchmarks.modules import recurrence
from cliffless.compat.modules import parse_mlir
from cliffless.stablehlo import importer
from cliffless.stablehlo.operations import attributes_of, body_of, functions_of, operations_in

FOLDER = os.environ.get("STABLEHLO_TESTDATA")
FILES = sorted(Path(FOLDER).glob("*.mlir")) if FOLDER else []


def returning_what_it_checks(text):
    module = parse_mlir(text)
    main = functions_of(module)["main"]
    *ops, last = operations_in(body_of(main))
    checks = [
        op
        for op in ops
        if op.name == "stablehlo.custom_call" and "check." in str(op.attributes["call_target_name"])
    ]
    values = [check.operands[0] for check in checks]
    with module.context, ir.InsertionPoint(last), last.location:
        ir.Operation.create("func.return", operands=values)
        main.attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get([], [v.type for v in values])
        )
    for op in (last, *checks):
        op.erase()
    if "res_attrs" in attributes_of(main):
        del main.attributes["res_attrs"]
    return str(module)


@pytest.mark.skipif(not FOLDER, reason="STABLEHLO_TESTDATA does not name StableHLO's test programs")
@pytest.mark.parametrize("file", FILES or [None], ids=lambda file: file and file.stem)
def test_stablehlos_own_programs(file):
    text = file.read_text()
    assert optimised(text, round_trip=True).text.count("@check.") == text.count("@check.")
    outcome = same(returning_what_it_checks(text), round_trip=True, exact=True)
    assert not outcome.causes("import")


DTYPES = [np.int8, np.uint32, np.int64, np.float16, jnp.bfloat16, np.float32, np.float64]
OPERATIONS = [
    lambda x, y: x * y - 3,
    lambda x, y: jnp.where(x >= y, x // (y + 1), -y),
    lambda x, y: x.T.reshape(x.shape)[::-1] + y.max(0),
    lambda x, y: jnp.pad(x[1:, ::2], ((1, 0), (1, 1))) + y.sum(1, keepdims=True, dtype=y.dtype),
    lambda x, y: x.at[y[0].astype(np.int32)].add(y[1]),
    lambda x, y: x.at[y[0, 0].astype(np.int32), 1:3].set(7),
    lambda x, y: jnp.take_along_axis(x, y.astype(np.int32), 1, mode="clip"),
    lambda x, y: lax.dynamic_update_slice(
        x, lax.dynamic_slice(y, (i := x[0, 0].astype(np.int32), -i), (2, 2)), (-i, i)
    ),
    lambda x, y: jnp.sort(x, 0, descending=True) + jnp.argsort(y).astype(x.dtype),
    lambda x, y: (x @ y.T) @ y + jnp.cumsum(y, 1, y.dtype),
    lambda x, y: lax.switch(y[0, 1].astype(np.int32), [lambda: x, lambda: y + x, lambda: -y]),
    lambda x, y: lax.fori_loop(0, 3, lambda i, c: c + y[i], x),
    lambda x, y: (
        jnp.concatenate([x[:1], np.arange(8).reshape(2, 4).astype(x.dtype)]) + lax.top_k(y, 4)[0]
    ),
]


@given(
    st.sampled_from(DTYPES), st.lists(st.integers(0, len(OPERATIONS) - 1), min_size=1, max_size=4)
)
def test_random_programs(dtype, numbers):
    def fn(x, y):
        for number in numbers:
            x, y = OPERATIONS[number](x, y).astype(dtype), x
        return x

    with jax.enable_x64(True):
        args = (3 * normal(2, 3, 4)).astype(np.int8).astype(dtype)
        module = lowered(fn, *args)
    same(module, *args, round_trip=True)


def test_spellings_that_jax_never_writes():
    module = """
func.func @main(%x: tensor<2x3xf32>, %at: tensor<4xui8>, %p: tensor<i1>)
    -> (tensor<3x5x2xf32>, tensor<4x3xf32>, tensor<2x3xf32>, tensor<i1>, tensor<3xf32>) {
  %0 = stablehlo.broadcast_in_dim %x, dims = [2, 0] : (tensor<2x3xf32>) -> tensor<3x5x2xf32>
  %1 = "stablehlo.gather"(%x, %at) <{slice_sizes = array<i64: 1, 3>,
      dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0],
        start_index_map = [0], index_vector_dim = 1>
      }> : (tensor<2x3xf32>, tensor<4xui8>) -> tensor<4x3xf32>
  %2 = "stablehlo.if"(%p) ({
    stablehlo.return %x : tensor<2x3xf32>
  }, {
    %n = stablehlo.negate %x : tensor<2x3xf32>
    stablehlo.return %n : tensor<2x3xf32>
  }) : (tensor<i1>) -> tensor<2x3xf32>
  %3 = stablehlo.add %p, %p : tensor<i1>
  %five = stablehlo.constant dense<5.0> : tensor<f32>
  %4 = stablehlo.reduce(%x init: %five) applies stablehlo.maximum across dimensions = [0]
      : (tensor<2x3xf32>, tensor<f32>) -> tensor<3xf32>
  %pair = stablehlo.tuple %4, %3 : tuple<tensor<3xf32>, tensor<i1>>
  %5 = stablehlo.get_tuple_element %pair[0] : (tuple<tensor<3xf32>, tensor<i1>>) -> tensor<3xf32>
  return %0, %1, %2, %3, %5
      : tensor<3x5x2xf32>, tensor<4x3xf32>, tensor<2x3xf32>, tensor<i1>, tensor<3xf32>
}"""
    for flag in (True, False):
        same(
            module,
            normal(2, 3),
            np.array([0, 1, 200, 2], np.uint8),
            np.bool_(flag),
            round_trip=True,
            exact=True,
        )


def test_text_on_which_nothing_fires_comes_back_as_it_was():
    module = "// a comment\n" + lowered(lambda x: jnp.sort(x) @ x, normal(4, 4))
    assert optimised(module).text == module


def signature(text):
    return re.sub(
        r" loc\([^)]*\)+", "", next(line for line in text.splitlines() if "@main" in line)
    )


def test_signature_aliasing_and_locations_are_kept():
    module = lowered(lambda x, w: {"states": indrnn(x, w)}, *indrnn_args(), donate_argnums=0)
    outcome = optimised(module)
    assert "tf.aliasing_output" in signature(module)
    assert signature(outcome.text) == signature(module)
    assert "helpers.py" in outcome.applied("reroll")[0].source
    assert "helpers.py" in outcome.text
    assert "origin@" not in outcome.text


def test_shardings_are_kept():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    split = NamedSharding(mesh, PartitionSpec(None, "x"))

    def fn(x, w):
        return lax.with_sharding_constraint(indrnn(x, w) * 2, split)

    module = lowered(fn, *indrnn_args(24, (4, 8)), in_shardings=(split, None))
    text = optimised(module, round_trip=True).text
    for pattern in (
        r"sdy\.mesh @.*?>",
        r"#sdy\.sharding<.*?>",
        r"sharding_constraint %\w+ (<.*?>)",
        r"num_partitions = \d",
    ):
        assert re.findall(pattern, text) == re.findall(pattern, module) != []


def test_effects_and_tokens_keep_their_order():
    module = """
func.func @main(%t: !stablehlo.token, %x: tensor<f32>) -> !stablehlo.token {
  stablehlo.custom_call @first(%x) {has_side_effect = true} : (tensor<f32>) -> ()
  %unused = stablehlo.custom_call @pure(%x) : (tensor<f32>) -> tensor<f32>
  %0 = "stablehlo.outfeed"(%x, %t) : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
  %1 = call @inner(%0, %x) : (!stablehlo.token, tensor<f32>) -> !stablehlo.token
  "unheard.of"() {name = @third} : () -> ()
  return %0 : !stablehlo.token
}
func.func private @inner(%t: !stablehlo.token, %x: tensor<f32>) -> !stablehlo.token {
  %0 = stablehlo.custom_call @second(%t, %x) {has_side_effect = true}
      : (!stablehlo.token, tensor<f32>) -> !stablehlo.token
  return %0 : !stablehlo.token
}"""
    text = optimised(module, round_trip=True).text
    assert re.findall(r"@first|outfeed\b|call @inner|@third|@second", text) == [
        "@first",
        "outfeed",
        "call @inner",
        "@third",
        "@second",
    ]


def test_an_unknown_dialects_region_keeps_what_it_uses():
    use = '"my.op"() ({ "my.use"(%h3) {with = @helper} : (tensor<8xf32>) -> () }) : () -> ()'
    helper = "func.func private @helper() { return }"
    outcome = optimised(recurrence(60).replace("return", f"{use}\nreturn") + helper)
    assert outcome.applied("reroll")
    assert outcome.text.count("@helper") == 2
    assert outcome.text.count("stablehlo.tanh") == 1
    assert '"my.use"' in str(parse_mlir(outcome.text))


def test_other_functions_are_optimised_or_left_with_a_finding():
    others = """
func.func @dynamic(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }
func.func @quantised(%x: tensor<2x!quant.uniform<i8:f32, 0.5>>) -> () { return }
func.func @forever(%x: tensor<f32>) -> tensor<f32> {
  %0 = call @forever(%x) : (tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
func.func private @declared(tensor<f32>) -> tensor<f32>
"""
    outcome = optimised(recurrence(60) + "\n" + recurrence(80).replace("@main", "@other") + others)
    assert len(outcome.applied("reroll")) == 2
    assert all(
        f"@{name}(" in outcome.text for name in ("main", "other", "dynamic", "quantised", "forever")
    )
    named = {f.detail.split()[0]: f.cause for f in outcome.findings if f.kind == "import"}
    assert named == {"@dynamic": "symbolic_shape", "@quantised": "dtype"}


@pytest.mark.parametrize(
    ("depth", "calls"), [(3000, 1), (60, 2)], ids=["a long chain", "an exponential tree"]
)
def test_deep_calls_neither_overflow_nor_hang(depth, calls):
    kind = "tensor<f32>"
    functions = [f"func.func private @f{depth}(%x0: {kind}) -> {kind} {{ return %x0 : {kind} }}"]
    for level in range(depth):
        body = "".join(
            f"%x{i + 1} = call @f{level + 1}(%x{i}) : ({kind}) -> {kind}\n" for i in range(calls)
        )
        head = "@main" if level == 0 else f"private @f{level}"
        functions.append(
            f"func.func {head}(%x0: {kind}) -> {kind} {{\n{body} return %x{calls} : {kind} }}"
        )
    module = "\n".join(functions)
    assert optimised(module).text == module


def test_a_failure_leaves_the_module_with_one_warning(monkeypatch):
    monkeypatch.setenv("CLIFFLESS", "on")
    monkeypatch.setattr(importer.Importer, "function", lambda *_: 1 / 0)
    with pytest.warns(cliffless.CliffWarning, match="ZeroDivisionError"):
        assert optimised(recurrence(60)).text == recurrence(60)
    with pytest.raises(ZeroDivisionError):
        optimised(recurrence(60), strict=True)
