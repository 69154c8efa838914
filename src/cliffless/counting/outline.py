"""The loops inside one of our kernels whose trip counts depend on data.

A mark has room for one such loop, and none for its source line, which must stay out of the key of
JAX's cache. So the kernel's call lies in a scope, `cliffless_outline[...]`, whose name has them all
as quoted JSON:

    body = [flops, transcendentals, part, ...]
    part = [trips or null, scope, source, body, ...]     several bodies are a choice among them
"""

import json
import re
from typing import Any
from urllib.parse import quote, unquote

from cliffless.counting.marks import Mark
from cliffless.counting.tree import OUTLINE, Body, Entry, named_scope
from cliffless.jaxpr.work import Work


def scope_for(outline: list[Any]) -> str:
    return f"{OUTLINE}[{quote(json.dumps(outline, separators=(',', ':')), safe='')}]"


def inside_of(kernel: Entry, mark: Mark) -> Body | None:
    """The kernel's work, with its loops. None if the mark's figures are final."""
    if found := re.search(rf"{OUTLINE}\[([^\]]*)\]", kernel.scope):
        try:
            outline = json.loads(unquote(found[1]), parse_constant=int)
            return body_of(outline, mark.name, kernel.scope[: found.start()], kernel)
        except (RecursionError, TypeError, ValueError):
            raise ValueError(f"the scope {OUTLINE} of {mark.name} is damaged") from None
    if not mark.loops:
        return None
    each = Work(mark.loop_flops, mark.loop_transcendentals)
    rest = Work(mark.flops, mark.transcendentals or 0) + each * -mark.loops
    place: Any = {"scope": named_scope(kernel.scope), "source": kernel.source}
    step = Body([Entry(mark.name, each, **place)])
    loop = Body([Entry("while", bodies=(step,), trips=None, is_loop=True, **place)])
    return Body([Entry(mark.name, rest, **place), Entry("", bodies=(loop,), trips=mark.loops)])


def body_of(outline: list[Any], name: str, around: str, caller: Entry) -> Body:
    """Its scopes are relative to `around`. What has no line of its own takes the caller's."""
    flops, transcendentals, *parts = outline
    work = Work(abs(flops), abs(transcendentals))
    ops = [Entry(name, work, named_scope(caller.scope), caller.source)]
    for trips, scope, source, *bodies in parts:
        op = Entry("while", scope=named_scope(f"{around}/{scope}"), source=source or caller.source)
        op.trips, op.is_loop = None if trips is None else abs(trips), trips != 1
        op.bodies = tuple(body_of(body, name, around, op) for body in bodies)
        ops.append(op)
    return Body(ops)
