"""A `sort` of which most is used, or a `top_k` of a large part, as a call of our own sort."""

import math

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.algorithms import sort
from cliffless.codegen.algorithms.select.keys import keys_of
from cliffless.codegen.region import Region, Result
from cliffless.compat.jaxprs import Atom, Eqn, aval_of
from cliffless.decompositions import sort_keys
from cliffless.jaxpr.atoms import identity_of, shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import producers, variables
from cliffless.jaxpr.findings import Declined
from cliffless.passes.array_ops.site import Rewrite, Site
from cliffless.perf.machine import Usage

_MOST_FIELDS = 4
_KERNELS_WORTH = 3  # of compile time


def sorted_by_kernel(eqn: Eqn, site: Site) -> Rewrite | None:
    """Raises `Declined` if it cannot give stock's order, or would not be faster."""
    if not site.is_a_cliff([eqn], _KERNELS_WORTH):
        return None
    site.check_kernels()
    name, out, is_sort = eqn.primitive.name, Builder(eqn), eqn.primitive.name == "sort"
    axis = int(eqn.params["dimension" if is_sort else "axis"])
    compared, length = eqn.invars[: eqn.params.get("num_keys", 1)], shape_of(eqn.invars[0])[axis]
    _check(eqn, length)
    words = out.apply_many(lambda *xs: sort_keys.keys_of(name, xs, "cpu"), *compared)
    if len(variables(words)) < len(words):
        raise Declined("structure", "a key is a constant")
    keys, inputs = keys_of(
        Region(producers(out.eqns), [Result(w, ()) for w in variables(words)]), axis
    )
    sources: list[Atom | None] = [
        None if x not in compared and _are_positions(x, axis, site) else x for x in eqn.invars
    ]
    sources += [None] * (not is_sort)
    used = [(var, x) for var, x in zip(eqn.outvars, sources, strict=True) if site.is_used(var)]
    numbers = {identity_of(x): i for i, x in enumerate(inputs)}
    outputs, in_place = list[sort.Output](), dict[int, int]()
    for var, source in used:
        if source is not None and identity_of(source) not in numbers:
            numbers[identity_of(source)] = len(inputs)
            inputs.append(source)
        number = None if source is None else numbers[identity_of(source)]
        if number is not None and source is not None and is_sort and site.is_reusable(source):
            in_place[number] = len(outputs)
        outputs.append(sort.Output(aval_of(var).dtype, number, number in in_place))
    is_alone, kept = is_sort and len(eqn.invars) == 1, shape_of(eqn.outvars[0])[axis]
    plan = sort.RowSort(keys, len(inputs), outputs, is_alone, kept)
    if len(plan.fields) > _MOST_FIELDS:
        raise Declined("parameter", f"the keys have more than {64 * _MOST_FIELDS - 32} bits")
    size = size_of(eqn.invars[0])
    usage = Usage({"kernel sorted byte": size * plan.item_bytes * math.log2(length)})
    site.check_gain([eqn], usage, pieces=size)
    results = [var for var, _ in used]
    call = site.call(sort.routine(plan, site.machine), inputs, results, [eqn], in_place)
    rows = f" in each of {size // length:,} rows" * (size > length)
    return Rewrite([call], f"a vectorised CPU kernel sorts {length:,} entries{rows}")


def _are_positions(x: Atom, axis: int, site: Site) -> bool:
    return (
        getattr(aval_of(x).dtype, "kind", "") in ("i", "u") and site.values.counts_along(x) == axis
    )


def _check(eqn: Eqn, length: int) -> None:
    name, count = eqn.primitive.name, eqn.params.get("num_keys", 1)
    for position, dtype in enumerate(aval_of(x).dtype for x in eqn.invars):
        is_plain = dtype in ir.DTYPES or dtype in (np.float16, np.complex64)
        if not is_plain or (position < count and dtype not in ir.DTYPES):
            raise Declined("dtype", f"kernels do not sort the type {dtype}")
    if name == "top_k" and aval_of(eqn.invars[0]).dtype == ir.BFLOAT16:
        raise Declined("dtype", "XLA changes the bits of a bfloat16 NaN in a `top_k`")
    if length >= 2**31:
        raise Declined("array_size", "the axis has 2³¹ entries or more, and positions have 32 bits")
    if name == "sort" and len(eqn.invars) > count and not eqn.params["is_stable"]:
        raise Declined(
            "order", "XLA's unstable sort has its own order of ties; a stable one can be faster"
        )
