"""The kernels that an opened loop can become, and the memory that they may use."""

from collections.abc import Collection, Iterator

from cliffless.codegen.lower.control import Translation, translate
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.program import Body, Loop, every_node, name_of
from cliffless.compat.jaxprs import Eqn, Var
from cliffless.jaxpr.atoms import bytes_of
from cliffless.passes.forms import allowed_growth_of

NEEDS_MEMORY = "the kernel would need more memory than XLA's loop"


def translations(body: Body, reusable: Collection[Var]) -> Iterator[Translation]:
    """With its independent lanes apart, if it has any, and as one lane."""
    lanes = Lanes(body)
    if lanes.axes:
        yield translate(body, lanes, reusable)
    yield translate(body, Lanes(), reusable)


def spare_bytes(loop: Eqn, body: Body) -> int:
    """Scratch memory that XLA would need too, and what the never-worse promise allows on top."""
    *inner, outer = [node for node in every_node(body.nodes) if isinstance(node, Loop)][::-1]
    products = [node for node in every_node(body.nodes) if name_of(node) == "dot_general"]
    stored = sum(bytes_of(var) for each in inner for var in each.outvars)
    stored += max((bytes_of(node.outvars[0]) for node in products), default=0)
    stored += max(map(bytes_of, outer.carries), default=0)
    return stored + allowed_growth_of(loop)
