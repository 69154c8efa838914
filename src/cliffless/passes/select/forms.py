"""Choosing a selection's form for the platform, or leaving the sort alone.

Times are rough nanoseconds per entry. The CPU's were measured; the accelerators' are estimates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cliffless.compat.jaxprs import Atom, aval_of
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.sharding import Splits
from cliffless.jaxpr.values import Values
from cliffless.passes.kernel.availability import cpu_kernels_can_run
from cliffless.passes.select import bisection, kernel
from cliffless.passes.select.orders import Order
from cliffless.passes.select.portable import Portable
from cliffless.passes.select.selection import Selection
from cliffless.passes.select.shards import Shards
from cliffless.perf import choice
from cliffless.perf.choice import Candidate, Estimate
from cliffless.perf.machine import machine_for
from cliffless.perf.xla import comparisons_of

# Entries over all rows. With fewer, a sort takes about as long as a selection's own overhead.
_FEWEST_ENTRIES = {"cpu": 2**10, "gpu": 2**16, "tpu": 2**15}
_ALWAYS_FEW = 16  # ranks read at computed places, however short the row
_SPARE_BYTES = 2**20
# The largest `k` for which XLA has a kernel of its own. A TPU uses it only for a matrix.
_OWN_TOP_K = {"gpu": {"float32": 16, "bfloat16": 16}, "tpu": {"float32": 256, "bfloat16": 64}}
_MOST_BISECTED, _MARGIN, _COMPARISON = 16, 2, 8


@dataclass(frozen=True)
class Form:
    """A way to select. `write` is also told how the selection's operands are computed."""

    description: str
    write: Callable[[Builder, Values], list[Atom]]


def check_order(order: Order, context: Context) -> None:
    """The preconditions that hold or fail whatever is done with the result."""
    if math.prod(order.shape) < _FEWEST_ENTRIES.get(context.platform, math.inf) or order.length < 2:
        raise Declined("too_small", f"the `{order.name}` is too small to gain from a selection")
    if order.length >= 2**31:
        raise Declined("array_size", "the axis has 2³¹ entries or more, and positions have 32 bits")
    order.check_types()


def choose(selection: Selection, context: Context, splits: Splits | None) -> Form:
    """The selection's form. Raises `Declined` if none is expected to beat the sort."""
    _check_that_few_are_used(selection)
    has_kernel = _has_kernel(selection, context)
    if splits is None and has_kernel:
        return Form("which a CPU kernel finds", partial(kernel.write, selection))
    if splits is None:
        return _portable(Portable(selection, context.platform))

    order = selection.order
    sharding = splits.common_sharding(order.eqn.invars, context.mesh)
    mesh = aval_of(order.eqn.invars[0]).sharding.mesh
    if sharding is not None and not mesh.manual_axes and (mesh.empty or mesh == sharding.mesh):
        shards = Shards(selection, sharding, context.platform)
        if shards.count == 1 and not has_kernel:
            _portable(Portable(selection, context.platform))  # or each device would sort after all
        return _sharded(selection, shards)
    if mesh.explicit_axes:
        raise Declined("sharding", "the mesh mixes kinds of axes, so the sharding is not known")
    if not any(order.axis in splits[operand] for operand in order.eqn.invars):
        return _portable(Portable(selection, context.platform))
    if context.mesh is None or order.length % context.mesh.size:
        raise Declined(
            "sharding",
            "the axis may be sharded unevenly, and a selection might gather it; "
            "`with_sharding_constraint` on the operand would say how it is split",
        )
    return _portable(Portable(selection, context.platform, context.mesh.size))


def _check_that_few_are_used(selection: Selection) -> None:
    order, count = selection.order, selection.count
    if not count:
        raise Declined("empty", f"no entry of the `{order.name}` is used")
    if len(selection.fixed) == order.length:
        raise Declined(
            "mostly_used",
            f"all {order.length:,} positions of the `{order.name}` may be used; "
            "if you need only some, slice them out inside the jit",
        )
    if 2 * len(selection.fixed) > order.length or count > max(order.length / 2, _ALWAYS_FEW):
        raise Declined("mostly_used", f"{selection.summary} which is more than half")


def _key_words(order: Order) -> int:
    dtypes = [aval_of(atom).dtype for atom in order.compared]
    return sum(math.ceil(dtype.itemsize / 4) for dtype in dtypes)


def _has_kernel(selection: Selection, context: Context) -> bool:
    order, count = selection.order, selection.count
    steps_to_order_ranks = (count - len(selection.fixed)) * count
    bytes_of_ranks_and_positions = 4 * count * (order.rows + 1)
    return (
        cpu_kernels_can_run(context)
        and _key_words(order) <= kernel.MOST_KEY_WORDS
        and steps_to_order_ranks <= 256 * order.length
        and bytes_of_ranks_and_positions <= sum(map(bytes_of, order.eqn.invars)) + _SPARE_BYTES
    )


def _sharded(selection: Selection, shards: Shards) -> Form:
    if shards.count == 1:
        return Form("which each device selects from its own rows", shards.write_whole_rows)
    if 2 * shards.count * sum(selection.ends) <= shards.length:
        offered = f"{sum(selection.ends):,} candidates from each of {shards.count} shards"
        return Form(f"which are merged from {offered}", shards.write_merge)
    if selection.count > _MOST_BISECTED:
        raise Declined("sharding", "the axis is sharded, and too many ranks are used to exchange")
    return Form(f"which are found by counting on {shards.count} shards", shards.write_bisection)


def _portable(portable: Portable) -> Form:
    selection, platform = portable.selection, portable.platform
    order, words = selection.order, _key_words(selection.order)
    steps = selection.count * words * bisection.passes(32 * words, order.length)
    own = _OWN_TOP_K.get(platform, {}).get(aval_of(order.eqn.invars[0]).dtype.name, 0)
    if order.eqn.params.get("k", math.inf) <= own and (platform == "gpu" or len(order.shape) == 2):
        raise Declined("slower", f"XLA has a {platform.upper()} kernel of its own for this `top_k`")
    prefilter = Form("which a prefilter of blocks finds", portable.write_prefilter)
    counting = Form("which are found by counting", portable.write_bisection)
    may_count, where = selection.count <= _MOST_BISECTED, platform.upper()
    slower = Declined("slower", f"{selection.summary} but no portable form beats it on the {where}")
    if platform == "cpu":
        times = {prefilter: 0.4 * words + 100 * portable.share_sorted}
        times |= {counting: 0.4 * steps} if may_count else {}
        scale = 1e-9 * math.prod(order.shape)
        offers = [
            Candidate("selection", Estimate(time * scale), partial(replace, form), slower)
            for form, time in times.items()
        ]
        machine = replace(machine_for("cpu"), margin=_MARGIN)
        return choice.choose(
            Estimate(_COMPARISON * comparisons_of(order.eqn) * scale), offers, machine
        )
    if portable.share_sorted < 1 / 4:
        return prefilter
    # A GPU's radix sort takes a few passes. A TPU's merge network takes log² n / 2 steps.
    if may_count and platform == "tpu" and steps < math.log2(order.length) ** 2 / 2:
        return counting
    raise slower
