"""Letting a result take the memory of an operand that has been read by then."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cliffless.codegen import ir
from cliffless.codegen.lower.translator import Translation
from cliffless.codegen.region import Region
from cliffless.compat.jaxprs import Var, aval_of


def overwriting(translation: Translation, region: Region) -> ir.Kernel:
    """Pairs each reusable operand with the first free result that may overwrite it."""
    kernel, operands = translation
    accesses = defaultdict(list)
    for order, each in enumerate(ir.walk(kernel.body) if region.reusable else ()):
        if isinstance(each, ir.Load | ir.Store):
            accesses[each.buffer].append((order, each))
    pairs = dict(kernel.in_place)
    passed_on = {array.buffer for call in ir.calls_in(kernel.body) for array in call.arrays}
    for source, at in ir.first_parts(kernel.inputs).items():
        operand = operands[at]
        is_own = source.parts == 1 and source not in passed_on
        if isinstance(operand, Var) and operand in region.reusable and is_own:
            for target, result in zip(kernel.outputs, region.results, strict=True):
                old, new = aval_of(operand), aval_of(result.parts[0])
                is_free = target.parts == 1 and source not in pairs and target not in pairs.values()
                both = [each for _, each in sorted(accesses[source] + accesses[target])]
                if (
                    is_free
                    and (old.shape, old.dtype) == (new.shape, new.dtype)
                    and _is_safe(both, kernel)
                ):
                    pairs[source] = target
    return replace(kernel, in_place=pairs)


def _is_safe(accesses: Sequence[ir.Load | ir.Store], kernel: ir.Kernel) -> bool:
    """Whether each element is read only by the one lane and step that then writes it."""
    *loads, store = accesses
    axes = [symbol for symbol, _ in store.address.terms if isinstance(symbol, ir.Axis)]
    is_once = math.prod(axis.extent for axis in axes) == store.buffer.size
    is_own = isinstance(store, ir.Store) and is_once and set(axes) >= set(kernel.lanes)
    return is_own and all(
        isinstance(load, ir.Load)
        and load.buffer is not store.buffer
        and (load.address.offset, dict(load.address.terms))
        == (store.address.offset, dict(store.address.terms))
        for load in loads
    )
