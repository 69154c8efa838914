"""Changing a module so that XLA can convert it to HLO, where it is counted.

XLA needs a `main`, and knows no other dialect and no function without a body. It recurses through
calls, and takes a dynamic size for a huge negative one. So what it cannot take becomes a custom
call, named for the operation or the function, which is then listed as unknown.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from cliffless.counting.marks import ATTRIBUTE, Mark
from cliffless.counting.tree import inside_out
from cliffless.stablehlo.operations import (
    attributes_of,
    body_of,
    entry_among,
    functions_of,
    is_public,
    nested,
    operations_in,
)

_DIALECTS = ("stablehlo", "chlo", "mhlo", "sdy", "func", "arith", "shape", "tensor")
_FOREIGN_ATTRIBUTE = re.compile(rf'"(?:[^"\\]|\\.)*"|([#!](?!(?:{"|".join(_DIALECTS)})\b)\w)')
_STORAGE_OF_QUANTISED = re.compile(r"!quant\.uniform<([iu])(\d+).*(?=>$)")
_TYPE_OF_XLA = re.compile(
    r"tensor<(\d+x)*(?!index)[a-z][\w<>]*>|tensor<.*#stablehlo\.bounds<.*|!stablehlo\..*|[a-z]+\d.*"
)
_NAMES_A_FUNCTION = ("callee", "decomposition", "called_computations")
_UNWRITTEN = "AllocateBuffer"  # a target that costs nothing


def _size(value: Any) -> int:
    return math.prod(value.type.shape)


def _dynamic_convolution(op: Any) -> int:
    """Its padding is not known, so every tap counts."""
    axes = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    features = op.operands[1].type.shape[axes.kernel_output_feature_dimension]
    return 2 * _size(op.results[0]) * _size(op.operands[1]) // max(features, 1)


# The FLOPs of the operations that HLO has no counterpart for.
_FLOPS: dict[str, Callable[[Any], int]] = {
    "uniform_quantize": lambda op: 5 * _size(op.results[0]),  # scale, shift, round, clamp, convert
    "uniform_dequantize": lambda op: 3 * _size(op.results[0]),
    "unary_einsum": lambda op: _size(op.operands[0]) - _size(op.results[0]),
    "dynamic_conv": _dynamic_convolution,
    **dict.fromkeys(["dynamic_broadcast_in_dim", "dynamic_gather", "dynamic_iota"], lambda op: 0),
    **dict.fromkeys(["dynamic_pad", "dynamic_reshape", "real_dynamic_slice"], lambda op: 0),
}


def make_countable(module: Any) -> list[str]:
    """Changes it in place, and returns notes. Raises `ValueError` if a function calls itself."""
    functions = functions_of(module)
    entry = entry_among(functions)
    with module.context, ir.Location.unknown():
        changer = _Changer(functions)
        changer.strip(module.operation)
        callees = {name: changer.change(function) for name, function in functions.items()}
        roots = _roots(functions, callees) if entry is None else [_name_of(entry)]
        for name in _callees_first(roots, callees):  # XLA then meets none that it has to enter
            module.body.append(functions[name])
        _give_a_main(module, [functions[name] for name in roots])
    several = f"The module has no `main`, so each of {len(roots)} functions is counted once."
    untyped = "Values with a dynamic shape or a foreign type are counted as no bytes."
    return [several] * (len(roots) > 1) + [untyped] * changer.has_lost_types


def without_operation(module: Any, name: str) -> bool:
    """Replace each one that has this name by a custom call. Returns whether there was any."""
    found = [op for op in nested(module.operation) if op.name == name and len(op.results)]
    with module.context:
        for op in reversed(found):
            _replace(op, name, _FLOPS.get(name.removeprefix("stablehlo.")))
    return bool(found)


class _Changer:
    def __init__(self, functions: Mapping[str, Any]) -> None:
        self.has_lost_types = False
        self._defined = {name for name, each in functions.items() if _is_defined(each)}
        self._nothing = ir.Type.parse("tensor<0xi8>")
        self._type_for = functools.cache(self._retyped)
        self._is_foreign = functools.cache(_is_foreign)

    def change(self, function: Any) -> list[str]:
        """Returns the functions that it still calls."""
        signature = function.attributes["function_type"].value
        inputs, results = ([*map(self._type_for, x)] for x in (signature.inputs, signature.results))
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
        self.strip(function)
        if not _is_defined(function):
            return []
        callees: list[str] = []
        pending = [body_of(function)]
        while pending:
            block = pending.pop()
            self._retype(block.arguments)
            for op in operations_in(block):
                if self._keeps(op, callees):
                    pending += [inner for region in op.regions for inner in region.blocks]
        return callees

    def _keeps(self, op: Any, callees: list[str]) -> bool:
        self._retype(op.results)
        named, name = [*_functions_named_by(op)], op.name.removeprefix("stablehlo.")
        is_typed = self._nothing not in (value.type for value in (*op.operands, *op.results))
        passes_values_on = named or name in ("while", "case", "if", "return", "func.return")
        if name == "constant" and _is_elided(attributes_of(op)["value"]):
            _replace(op, _UNWRITTEN)
        elif missing := [each for each in named if each not in self._defined]:
            _replace(op, missing[0])
        elif op.name.partition(".")[0] not in _DIALECTS or not (is_typed or passes_values_on):
            _replace(op, op.name)
        elif name.startswith("uniform_"):
            _replace(op, op.name, _FLOPS[name])
        else:
            self.strip(op)
            callees += named
            return True
        return False

    def strip(self, op: Any) -> None:
        for name, attribute in attributes_of(op).items():
            if name != "value" and self._is_foreign(attribute):
                del op.attributes[name]

    def _retype(self, values: Sequence[Any]) -> None:
        for value in values:
            if (new := self._type_for(value.type)) != value.type:
                value.set_type(new)

    def _retyped(self, given: Any) -> Any:
        """A quantised type becomes its integers, and one that XLA lacks becomes an empty array."""
        if isinstance(given, ir.TupleType):
            parts = (given.get_type(number) for number in range(given.num_types))
            return ir.TupleType.get_tuple([*map(self._type_for, parts)])
        text = _STORAGE_OF_QUANTISED.sub(lambda x: "u" * (x[1] == "u") + f"i{x[2]}", str(given))
        if _TYPE_OF_XLA.fullmatch(text):
            return ir.Type.parse(text)
        self.has_lost_types = True
        return self._nothing


def _is_elided(value: Any) -> bool:
    """Dumps often keep weights out of the text, as resources."""
    return not isinstance(value, ir.DenseElementsAttr) and str(value).startswith("dense_resource")


def _is_foreign(attribute: Any) -> bool:
    return any(_FOREIGN_ATTRIBUTE.findall(str(attribute)))


def _is_defined(function: Any) -> bool:
    """One of several blocks has branches of another dialect, and counts as only declared."""
    return len(function.regions[0].blocks) == 1


def _name_of(function: Any) -> str:
    return function.attributes["sym_name"].value


def _functions_named_by(op: Any) -> Iterator[str]:
    for key in _NAMES_A_FUNCTION:
        named = op.attributes[key] if key in op.attributes else ()  # noqa: SIM401  (it has no `get`)
        for each in [named] if isinstance(named, ir.FlatSymbolRefAttr) else named:
            yield each.value


def _call_out(target: str, operands: Sequence[Any], types: list[Any]) -> Any:
    attributes: dict[str, Any] = {
        "call_target_name": ir.StringAttr.get(target),
        "has_side_effect": ir.BoolAttr.get(True),
    }
    return ir.Operation.create("stablehlo.custom_call", types, operands, attributes)


def _replace(op: Any, target: str, flops: Callable[[Any], int] | None = None) -> None:
    with ir.InsertionPoint(op), op.location:
        call = _call_out(target, [*op.operands], [result.type for result in op.results])
        if flops is not None:
            mark = ir.StringAttr.get(str(Mark(target, flops(op), 0)))
            call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({ATTRIBUTE: mark})
    for old, new in zip(op.results, call.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def _roots(functions: Mapping[str, Any], callees: Mapping[str, Collection[str]]) -> list[str]:
    """The public functions, or else those that nothing calls."""
    called = {name for names in callees.values() for name in names}
    public = [name for name, function in functions.items() if is_public(function)]
    return public or [name for name in functions if name not in called] or [*functions]


def _callees_first(roots: Sequence[str], callees: Mapping[str, Collection[str]]) -> list[str]:
    *order, _ = inside_out("", lambda name: callees.get(name, roots))
    done: set[str] = set()
    for name in order:
        if not done.issuperset(callees[name]):
            raise ValueError(f"@{name} calls itself, so its cost has no bound")
        done.add(name)
    return order


def _give_a_main(module: Any, roots: Sequence[Any]) -> None:
    if len(roots) == 1 and _is_defined(roots[0]):  # it keeps its donations and shardings
        roots[0].attributes["sym_name"] = ir.StringAttr.get("main")
        roots[0].attributes["sym_visibility"] = ir.StringAttr.get("public")
    else:
        signatures = [root.attributes["function_type"].value for root in roots]
        inputs = [each for signature in signatures for each in signature.inputs]
        main = func.FuncOp("main", (inputs, []), ip=ir.InsertionPoint(module.body))
        arguments = iter(main.add_entry_block().arguments)
        with ir.InsertionPoint(main.entry_block):
            results = [
                result
                for root, signature in zip(roots, signatures, strict=True)
                for result in _call(root, [next(arguments) for _ in signature.inputs]).results
            ]
            func.ReturnOp(results)
        returned = ir.FunctionType.get(inputs, [result.type for result in results])
        main.attributes["function_type"] = ir.TypeAttr.get(returned)
    for op in operations_in(module.body):
        is_function = op.name == "func.func"
        if is_function and _is_defined(op) and _name_of(op) != "main":
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
        elif not (_is_defined(op) if is_function else op.name.startswith("sdy.")):
            op.erase()


def _call(function: Any, operands: Sequence[Any]) -> Any:
    types = function.attributes["function_type"].value.results
    if _is_defined(function):
        return func.CallOp(types, _name_of(function), operands)
    return _call_out(_name_of(function), operands, types)
