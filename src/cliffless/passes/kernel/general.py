"""Whether any other loop becomes a CPU kernel, and which.

Preconditions, beyond those of `availability`:
1. Each primitive and type in the body has a rule, or an expansion into those that do (`opening`).
2. The steps are small. XLA has better code for large products, and threads for large arrays.
3. The kernel compiles quickly, and needs little more memory than XLA would.
"""

import math
from collections.abc import Sequence

from cliffless.codegen import ir
from cliffless.codegen.call import Plan, cpu_launch, describe_on_cpu
from cliffless.codegen.cpu import groups
from cliffless.codegen.cpu.host import host
from cliffless.codegen.lower.fusion import is_on_demand
from cliffless.codegen.lower.opening import TOO_LARGE, opened
from cliffless.codegen.lower.program import Body, Loop, Update, every_node, name_of
from cliffless.codegen.lower.reductions import LONG_SUM, LONGEST_CHAIN
from cliffless.codegen.region import Neighbourhood
from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.counting.model.trips import most_trips
from cliffless.decompositions.expansions import LINEAR_ALGEBRA
from cliffless.jaxpr.atoms import bytes_of, shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import JOINS
from cliffless.jaxpr.primitives import sides_of
from cliffless.passes.kernel.availability import (
    SECONDS_IN_A_LOOP,
    TOO_SHORT,
    check_may_be_a_kernel,
)
from cliffless.passes.kernel.translations import NEEDS_MEMORY, spare_bytes, translations

_QUICK_CODE, _MOST_CODE = 1500, 8000  # LLVM takes about half a millisecond for each
_ASSUMED_THREADS, _STEPS_OF_AN_INNER_WHILE = 2, 4
_LARGE_MATRIX_BYTES, _MOST_JOINED_BYTES = 2**19, 2**15
_LARGE_SIDE, _LARGE_MULTIPLIES = 64, 2**20
LARGE_PRODUCT = "a matrix product is large, and XLA's library is as fast"


def plan_general_kernel(loop: Eqn, around: Neighbourhood, context: Context) -> Plan:
    """Raises `Declined` with the precondition that does not hold. Compiles nothing."""
    check_may_be_a_kernel(loop, context)
    if context.in_loop and loop.primitive.name == "while" and most_trips(loop) in (0, 1):
        raise Declined("too_small", TOO_SHORT)
    body, expanded = opened(loop, around, context, _check_product)
    choices = {
        grouping: translation.inputs
        for translation in translations(body, around.reusable(loop))
        for grouping in groups.groupings(translation.kernel, host().vector_bytes)
    }
    spare = spare_bytes(loop, body)
    fitting = [plan for plan in choices if plan.workspace_bytes <= spare]
    if not fitting:
        raise Declined("memory", NEEDS_MEMORY)
    plan = min(fitting, key=_badness)
    if context.in_loop and not _calls_a_library(body, expanded):
        _check_that_it_is_long(loop, plan)
    _check_that_it_pays(plan)
    if plan.shares == 1 and _is_one_large_fusion(body):
        raise Declined(
            "large_step", "the step is one pass over large arrays, which XLA fuses as well"
        )
    if _badness(plan) > 2 * min(map(_badness, choices)):
        raise Declined("memory", NEEDS_MEMORY)
    lanes = math.prod(axis.extent for axis in plan.kernel.nests[0].lanes)
    return Plan(
        choices[plan],
        loop.outvars,
        plan.kernel.aliases,
        lambda: cpu_launch(groups.handler_module(plan)),
        describe_on_cpu(loop, lanes, plan.shares > 1),
        plan.workspace_bytes,
        expanded,
    )


def _badness(plan: groups.Grouping) -> float:
    slowness_to_compile = max(1, plan.estimate.code_size / _QUICK_CODE) ** 2
    return plan.seconds / min(plan.shares, _ASSUMED_THREADS) * slowness_to_compile


def _calls_a_library(body: Body, expanded: Sequence[Eqn]) -> bool:
    """Then XLA cannot compile the loops around it as one function in any case."""
    eqns = [node.eqn if isinstance(node, Update) else node for node in every_node(body.nodes)]
    return any(name_of(eqn) in LINEAR_ALGEBRA for eqn in expanded) or any(
        name_of(eqn).startswith("scatter")
        or (name_of(eqn) == "dot_general" and sides_of(eqn).long > 1)
        for eqn in eqns
        if isinstance(eqn, Eqn)
    )


def _check_that_it_is_long(loop: Eqn, plan: groups.Grouping) -> None:
    """An inner `while` is often over after a step or two, as those of NUTS's tree building are."""
    share = _STEPS_OF_AN_INNER_WHILE / ir.ASSUMED_TRIPS if loop.primitive.name == "while" else 1
    if share * plan.seconds < SECONDS_IN_A_LOOP:
        raise Declined("too_small", TOO_SHORT)


def _is_one_large_fusion(body: Body) -> bool:
    """As a stencil is. A kernel would store each shifted copy."""
    *_, loop = body.nodes
    if not isinstance(loop, Loop):
        return False
    joins = [node for node in loop.body.nodes if name_of(node) in JOINS]
    others = [node for node in loop.body.nodes if name_of(node) not in JOINS]
    is_large = sum(bytes_of(join.outvars[0]) for join in joins) > _MOST_JOINED_BYTES
    return is_large and all(isinstance(node, Eqn) and is_on_demand(node) for node in others)


def _check_product(product: Eqn) -> None:
    """A batch of small products is not a large one, nor is a small matrix applied to many rows."""
    terms, short, long, matrix_bytes = sides_of(product)
    exceeds_cache = min(terms, long) >= _LARGE_SIDE and matrix_bytes >= _LARGE_MATRIX_BYTES
    is_busy = terms * short * long >= _LARGE_MULTIPLIES
    if exceeds_cache or (is_busy and sorted((terms, short, long))[1] > _LARGE_SIDE):
        raise Declined("large_product", LARGE_PRODUCT)
    # The generator would find this too, but only after it had translated most of a large body.
    factors = zip(product.invars, product.params["dimension_numbers"][0], strict=True)
    matrix, summed = max(factors, key=lambda pair: size_of(pair[0]))
    is_down_columns = long > 1 and math.prod(shape_of(matrix)[max(summed, default=0) + 1 :]) > 1
    is_rounded = aval_of(matrix).dtype.kind in "fc"
    if is_down_columns and is_rounded and any(shape_of(matrix)[a] > LONGEST_CHAIN for a in summed):
        raise Declined("accuracy", LONG_SUM)


def _check_that_it_pays(plan: groups.Grouping) -> None:
    if plan.estimate.code_size > _MOST_CODE:
        raise Declined("code_size", TOO_LARGE)
    if 2 * plan.estimate.large_cycles > plan.estimate.cycles:
        raise Declined(
            "large_step", "the steps are large, and XLA can spread each over its threads"
        )
