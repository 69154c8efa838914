"""`cliffless.cost`, `cost_of` and `register_cost`."""

from collections.abc import Callable, Mapping
from typing import Any

from cliffless.api import absent, engine
from cliffless.counting.call import Rule, registered
from cliffless.counting.result import Cost
from cliffless.counting.tally import TripCounts

Trips = int | Mapping[str, int] | None


def cost(
    fn: Callable[..., Any], *, target: str | None = None, trip_counts: Trips = None
) -> Callable[..., Cost]:
    """The FLOPs, bytes and peak memory of `fn` for given arguments. It is compiled, and not run.

    ```python
    print(cliffless.cost(train_step, target="h100")(params, batch))
    ```

    Args:
        fn: Plain, or jitted by JAX, cliffless or a library. A plain one is costed as `jax.jit`
            compiles it. Its arguments may be arrays or `jax.ShapeDtypeStruct`s.
        target: "h100", "tpu-v4", "tpu-v5e" or "tpu-v6e". The device need not be present.
        trip_counts: For loops that depend on data: one count for all, or a dictionary whose keys
            are source lines ("model.py:12"), named scopes or the names in `Cost.unknown`.
    """
    if not callable(fn):
        raise TypeError(
            f"cost takes a function, not {type(fn).__name__}. For a module, use cost_of."
        )
    _check(target, trip_counts)

    def count(*args: Any, **kwargs: Any) -> Cost:
        return engine.counting.count_call(fn, args, kwargs, target, TripCounts(trip_counts))

    return count


def cost_of(program: Any, *, target: str | None = None, trip_counts: Trips = None) -> Cost:
    """The cost of a program that is already lowered, compiled or dumped. Nothing is run.

    Args:
        program: A `Compiled` or `Lowered` object, or a module as text, bytes or a `Path`: HLO, or
            StableHLO in any of its forms. A `Lowered` object is compiled first.
        target: Compile StableHLO for this device, instead of counting it as it is written.
        trip_counts: As for `cost`.
    """
    return cost_of_named(program, "<module>", target, trip_counts)


def cost_of_named(program: Any, name: str, target: str | None, trip_counts: Trips) -> Cost:
    """`cost_of`, with a name for the source lines of a module that has no locations."""
    _check(target, trip_counts)
    return engine.counting.count_program(program, target, TripCounts(trip_counts), name)


def register_cost(custom_call_target: str, rule: Rule | None) -> None:
    """Count every custom call with this target by `rule`, in place of any rule that it has.

    ```python
    cliffless.register_cost("matmul", lambda call: 2 * call.operands[0][-1] * call.results[0].size)
    ```

    `rule` gets a `cliffless.Call`. It returns FLOPs, a dictionary of `flops`, `transcendentals` and
    `bytes_accessed`, or None if it cannot tell. A rule of None removes the registered one.
    """
    if not isinstance(custom_call_target, str):
        raise TypeError(f"A custom call's target is a string, not {custom_call_target!r}.")
    if rule is None:
        registered.pop(custom_call_target, None)
    elif callable(rule):
        registered[custom_call_target] = rule
    else:
        raise TypeError(f"A rule is a function of a `cliffless.Call`, not {rule!r}.")


def _check(target: str | None, trip_counts: Trips) -> None:
    engine.require_internals()
    TripCounts(trip_counts)
    if target is not None:
        absent.platform_of(target)
