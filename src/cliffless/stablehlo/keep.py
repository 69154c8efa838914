"""Narrowing the entry point's results to the parts that the caller uses, as in `0[:100]`."""

import re
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from cliffless.stablehlo.operations import (
    body_of,
    dictionaries,
    entry_among,
    functions_of,
    nested,
    operations_in,
)

_WHOLE = re.compile(r"\s*([0-9]{1,9})\s*\[(.*)\]\s*", re.DOTALL)
_NUMBER = r"\s*([-+]?[0-9]{1,19})?\s*"
_ITEM = re.compile(f"{_NUMBER}(?:(:){_NUMBER}(?::{_NUMBER})?)?")


class KeepError(ValueError):
    def __init__(self, text: str, problem: str, position: int | None = None) -> None:
        at = "" if position is None else f", character {position + 1}"
        super().__init__(f"keep {text[:60]!r}{at}: {problem}")


def narrow(module: Any, keeps: Sequence[str]) -> None:
    entry, done = entry_among(functions_of(module)), set()
    for text in keeps:
        if (found := _WHOLE.fullmatch(text)) is None:
            position = re.match(r"\s*(?:[0-9]{1,9}\s*(?:\[[^\]]*\]?)?)?", text)
            raise KeepError(
                text,
                "expected a result's number and slices, as in 0[:100]",
                position.end() if position else 0,
            )
        if entry is None or len(entry.regions[0].blocks) != 1:
            raise KeepError(text, "the module has no `main`, and not exactly one public function")
        if _is_called(module, entry):
            raise KeepError(text, "the entry point is also called inside the module")
        last, number = operations_in(body_of(entry))[-1], int(found[1])
        if number >= len(last.operands):
            raise KeepError(
                text,
                f"the entry point has {len(last.operands)} result(s), counted from 0",
                found.start(1),
            )
        if number in done:
            raise KeepError(text, f"result {number} is named twice", found.start(1))
        done.add(number)
        whole = last.operands[number]
        if not isinstance(whole.type, ir.RankedTensorType) or not whole.type.has_static_shape:
            raise KeepError(text, f"result {number} is not a tensor of fixed shape")
        with ir.InsertionPoint(last), last.location:
            last.operands[number] = _part(
                whole, _indices(text, found.start(2), found[2], whole.type.shape)
            )
        _declare(entry, last, number)


def _is_called(module: Any, entry: Any) -> bool:
    name = entry.attributes["sym_name"].value
    return any(
        op.name == "func.call" and op.attributes["callee"].value == name
        for op in nested(module.operation)
    )


def _indices(text: str, position: int, inside: str, shape: Sequence[int]) -> list[int | range]:
    """One for each axis, read as NumPy reads them."""
    items, indices = inside.split(","), list[int | range]()
    ellipses = [item.strip() for item in items].count("...")
    if len(items) - ellipses > len(shape) or ellipses > 1:
        raise KeepError(text, f"too many indices for a result of shape {tuple(shape)}", position)
    for item in items:
        found = _ITEM.fullmatch(item)
        if item.strip() == "...":
            indices += map(range, shape[len(indices) : len(indices) + len(shape) - len(items) + 1])
        elif found is None or not item.strip():
            raise KeepError(text, "expected a number, a slice or `...`", position)
        else:
            start, stop, step = (None if found[i] is None else int(found[i]) for i in (1, 3, 4))
            size = shape[len(indices)]
            if step == 0 or (not found[2] and not -size <= (start or 0) < size):
                raise KeepError(
                    text,
                    "a step cannot be 0" if step == 0 else f"the axis has {size} entries",
                    position,
                )
            indices.append(range(size)[start:stop:step] if found[2] else (start or 0) % size)
            if indices[-1] == range(0):
                raise KeepError(text, f"it keeps none of the axis's {size} entries", position)
        position += len(item) + 1
    return [*indices, *map(range, shape[len(indices) :])]


def _part(whole: Any, indices: Sequence[int | range]) -> Any:
    spans = [each if isinstance(each, range) else range(each, each + 1) for each in indices]
    rising = [span if span.step > 0 else span[::-1] for span in spans]
    limits = [span[-1] + 1 if span else 0 for span in rising]
    part = stablehlo.slice(
        whole, [s.start for s in rising], limits, [s.step if len(s) > 1 else 1 for s in rising]
    )
    if backwards := [axis for axis, span in enumerate(spans) if span.step < 0]:
        part = stablehlo.reverse(part, backwards)
    shape = [len(each) for each in indices if isinstance(each, range)]
    if len(shape) < len(indices):
        part = stablehlo.reshape(ir.RankedTensorType.get(shape, whole.type.element_type), part)
    return part


def _declare(entry: Any, last: Any, number: int) -> None:
    """The narrowed result no longer has the shape that its alias, sharding and layout were for."""
    inputs = entry.attributes["function_type"].value.inputs
    entry.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get(inputs, [v.type for v in last.operands])
    )
    arguments, results = (dictionaries(entry, name) for name in ("arg_attrs", "res_attrs"))
    for each in arguments:
        if "tf.aliasing_output" in each and each["tf.aliasing_output"].value == number:
            del each["tf.aliasing_output"]
    for name in ("mhlo.sharding", "sdy.sharding", "mhlo.layout_mode") if results else ():
        results[number].pop(name, None)
    for name, group in (("arg_attrs", arguments), ("res_attrs", results)):
        if group:
            entry.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in group])
