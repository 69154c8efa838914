"""Reading MLIR operations: their attributes, their structure, and what they refer to."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir, passmanager

# What JAX writes on most functions and calls. They change nothing.
_HARMLESS = {"mhlo.layout_mode", "jax.result_info", "jax.arg_info"}


def attributes_of(op: Any) -> dict[str, Any]:
    given = op.attributes
    return {(named := given[i]).name: _value_of(named, op) for i in range(len(given))}


def _value_of(named: Any, op: Any) -> Any:
    """The bindings cannot show an array of complex numbers, and old ones crash if asked."""
    values = (*op.operands, *op.results) if named.name == "value" else ()
    is_hidden = any("complex" in str(value.type) for value in values)
    return object() if is_hidden else named.attr  # the stand-in equals no other


def is_annotated(attributes: Mapping[str, Any]) -> bool:
    """Whether it has a sharding or the like, which only the operation itself can keep."""
    return any("." in name and name not in _HARMLESS for name in attributes)


def integers(attribute: Any) -> tuple[int, ...]:
    return tuple(map(int, attribute))


def enum_of(attribute: Any) -> str:
    """The `LT` of `#stablehlo<comparison_direction LT>`."""
    return str(attribute).rstrip(">").split()[-1]


def operations_in(block: Any) -> list[Any]:
    return [view.operation for view in block.operations]


def body_of(op: Any, region: int = 0) -> Any:
    return op.regions[region].blocks[0]


def nested(op: Any) -> Iterator[Any]:
    """The operation and all inside it, each before its own."""
    pending = [op]
    while pending:
        yield (each := pending.pop())
        for region in each.regions:
            for block in region.blocks:
                pending += reversed(operations_in(block))


def functions_of(module: Any) -> dict[str, Any]:
    named = (op for op in operations_in(module.body) if op.name == "func.func")
    return {op.attributes["sym_name"].value: op for op in named}


def is_public(function: Any) -> bool:
    visibility = attributes_of(function).get("sym_visibility")
    return visibility is None or visibility.value == "public"


def entry_among(functions: Mapping[str, Any]) -> Any | None:
    """`main`, or else the only public function."""
    public = [function for function in functions.values() if is_public(function)]
    return functions.get("main") or (public[0] if len(public) == 1 else None)


def drop_unused_functions(module: Any) -> None:
    try:
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    except ir.MLIRError:  # it cannot see into a region of an unknown dialect, but the text can
        while True:
            text = module.operation.get_asm(large_elements_limit=8)
            mentions = Counter(re.findall(r"@([\w$.]+)", text))
            named = functions_of(module).items()
            unused = [each for name, each in named if mentions[name] == 1 and not is_public(each)]
            if not unused:
                return
            for function in unused:
                function.erase()


def dictionaries(function: Any, name: str) -> list[dict[str, Any]]:
    """Its `arg_attrs` or `res_attrs`. It is empty if none has any."""
    return [
        {entry.name: entry.attr for entry in each} for each in attributes_of(function).get(name, ())
    ]


def structure_of(op: Any) -> tuple[Hashable, list[Any]]:
    """A key that is equal for operations that do the same, and the values that it captures."""
    numbers: dict[Any, int] = {}
    captured: dict[Any, int] = {}

    def operand(value: Any) -> int:
        return numbers[value] if value in numbers else ~captured.setdefault(value, len(captured))

    def defined(values: Sequence[Any]) -> Hashable:
        for value in values:
            numbers[value] = len(numbers)
        return tuple(value.type for value in values)

    def key(each: Any) -> Hashable:
        inputs = (
            tuple(value.type for value in each.operands)
            if each is op
            else tuple(map(operand, each.operands))
        )
        regions = tuple(
            tuple(
                (defined(list(block.arguments)), *map(key, operations_in(block)))
                for block in region.blocks
            )
            for region in each.regions
        )
        return (
            each.name,
            tuple(attributes_of(each).items()),
            inputs,
            regions,
            defined(list(each.results)),
        )

    return key(op), list(captured)


def copy_of(op: Any, captured: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """At the current insertion point. `inputs` stand for its operands, and then for `captured`."""
    copy, count = op.clone(ir.InsertionPoint.current).operation, len(op.operands)
    replacements = dict(zip(captured, inputs[count:], strict=True))
    for inner in nested(copy) if captured else ():
        for position, value in enumerate(inner.operands):
            if value in replacements:
                inner.operands[position] = replacements[value]
    for position in range(count):
        copy.operands[position] = inputs[position]
    return list(copy.results)
