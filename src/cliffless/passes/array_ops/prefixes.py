"""Running totals in one pass, and the compaction that JAX writes with two of them."""

import math

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.algorithms import compaction, running
from cliffless.compat.jaxprs import Atom, Eqn, aval_of
from cliffless.jaxpr.atoms import argument_bytes, shape_of, size_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.ops import op_of
from cliffless.jaxpr.primitives import only_reshapes
from cliffless.jaxpr.values import Values
from cliffless.passes.array_ops.site import Rewrite, Site
from cliffless.perf.machine import Usage


def running_total(eqn: Eqn, site: Site) -> Rewrite:
    (operand,), name, axis = eqn.invars, eqn.primitive.name, eqn.params["axis"]
    shape, dtype, op = shape_of(operand), aval_of(operand).dtype, op_of(eqn).combine
    site.check_kernels()
    columns = math.prod(shape[axis + 1 :])
    if dtype.kind == "c" and op == "add":
        dtype, columns = np.finfo(dtype).dtype, 2 * columns
    if dtype not in (*ir.INTEGERS, *ir.FLOATS):
        raise Declined("dtype", f"kernels do not support a `{name}` of {dtype}")
    sizes = math.prod(shape[:axis]), shape[axis], columns
    plan = running.Running(op or running.LOGADDEXP, dtype, *sizes, eqn.params["reverse"])
    site.check_gain([eqn], Usage({"streamed byte": argument_bytes(eqn)}), sizes[0] * columns / 128)
    in_place = {0: 0} if site.is_reusable(operand) else {}
    call = site.call(running.routine(plan, site.machine), eqn.invars, eqn.outvars, [eqn], in_place)
    return Rewrite([call], f"a CPU kernel does `{name}` over {shape[axis]:,} entries in one pass")


def compacted(eqn: Eqn, site: Site) -> Rewrite | None:
    """cumsum(bincount(cumsum(flags))) has the position of each set flag, and then the length."""
    values, (result,) = site.values, eqn.outvars
    counting = values.producer(eqn.invars[0])
    if not _sums_rows(eqn) or counting is None or not _counts_in_rows(counting, values):
        return None
    ranking = values.producer(_unwrapped(counting.invars[1], values))
    if ranking is None or not _sums_rows(ranking):
        return None
    widening, shape = values.producer(ranking.invars[0]), shape_of(ranking.invars[0])
    if widening is None or widening.primitive.name != "convert_element_type":
        return None
    (flags,), replaced = widening.invars, [widening, ranking, counting, eqn]
    is_aligned = shape == shape_of(counting.invars[2]) and shape[-1] < 2**31
    if aval_of(flags).dtype != bool or not is_aligned or not site.is_a_cliff(replaced):
        return None
    site.check_kernels()
    length, size = shape[-1], shape_of(result)[-1]
    plan = compaction.Compaction(size_of(flags) // length, length, size, aval_of(result).dtype)
    call = site.call(compaction.routine(plan, site.machine), [flags], [result], replaced)
    return Rewrite([call], f"a CPU kernel finds {size:,} positions among {length:,} in one pass")


def _is_wide(atom: Atom) -> bool:
    return aval_of(atom).dtype in (ir.INT32, ir.INT64)


def _sums_rows(eqn: Eqn) -> bool:
    if eqn.primitive.name != "cumsum" or eqn.params["reverse"] or not _is_wide(eqn.outvars[0]):
        return False
    return eqn.params["axis"] == len(shape_of(eqn.outvars[0])) - 1


def _counts_in_rows(eqn: Eqn, values: Values) -> bool:
    """Whether it adds ones to zeros along the last axis, and drops what is out of range."""
    if eqn.primitive.name != "scatter-add" or not size_of(eqn.outvars[0]):
        return False
    access, constants = (
        indexing_of(eqn),
        (values.bounds(eqn.invars[0]), values.bounds(eqn.invars[2])),
    )
    return access.is_by_rows and access.drops and constants == ((0, 0), (1, 1))


def _unwrapped(index: Atom, values: Values) -> Atom:
    """What the index is made from, by steps that change no number from 0 up to 2³¹."""
    while (eqn := values.producer(index)) is not None:
        name, operands = eqn.primitive.name, eqn.invars
        test = values.producer(operands[0]) if name == "select_n" else None
        if only_reshapes(eqn) or (
            name == "convert_element_type" and _is_wide(operands[0]) and _is_wide(index)
        ):
            index = operands[0]
        elif name == "max" and (0, 0) in (bounds := [*map(values.bounds, operands)]):
            index = operands[bounds[0] == (0, 0)]
        elif test and test.primitive.name == "lt" and test.invars[0] is operands[1]:
            if values.bounds(test.invars[1]) != (0, 0):
                break
            index = operands[1]
        else:
            break
    return index
