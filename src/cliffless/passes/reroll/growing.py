"""Finding the loops that cannot be rolled because their shapes change, as with `x[:t]`."""

from collections.abc import Iterator, Sequence

import numpy as np

from cliffless.compat.jaxprs import Eqn
from cliffless.compat.sources import call_stack
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.findings import Finding
from cliffless.jaxpr.sources import source_of
from cliffless.passes.forms import FEWEST_STEPS, is_compile_cliff, unrolled_compile_seconds
from cliffless.passes.reroll.repeats import find_repeats
from cliffless.perf.effort import effort_of


def changing_shapes(eqns: Sequence[Eqn]) -> Iterator[Finding]:
    tokens = np.array([id(eqn.primitive) for eqn in eqns], np.int64)
    for repeat in find_repeats(np.unique(tokens, return_inverse=True)[1], FEWEST_STEPS):
        for first in range(repeat.start, repeat.start + repeat.period):
            column = eqns[first : repeat.stop : repeat.period]
            shapes = [tuple(map(shape_of, eqn.outvars)) for eqn in column]
            if len(set(shapes)) >= max(FEWEST_STEPS, len(column) // 2):
                break
        else:
            continue
        step = effort_of(eqns[repeat.start : repeat.start + repeat.period])
        seconds = unrolled_compile_seconds(step, repeat.count, stacks=True, varies=True)
        is_one_line = call_stack(column[1]) == call_stack(column[-2])
        if is_one_line and is_compile_cliff(repeat.count, seconds):
            sizes = " to ".join(str(list(each[0])) for each in (shapes[0], shapes[-1]))
            reason = (
                f"{repeat.count} steps stay unrolled: a shape changes with the step, from {sizes}; "
                "keep it fixed with a mask, or carry a running result"
            )
            yield Finding("reroll", False, source_of([column[1]]), reason, "changing_shape")
