"""The cost of custom calls, by their target."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cliffless.counting.call import Call, Rule, registered
from cliffless.counting.library import cpu, gpu, linalg, sparse
from cliffless.jaxpr import formulas
from cliffless.jaxpr.work import NOTHING, Work, as_count

# Notes to the compiler, and arrays that nothing has written yet.
FREE = (
    {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "LayoutConstraint", "Pin", "Unpin"}
    | {"AllocateBuffer", "CreateBuffer", "ConcatBitcast", "annotate_device_placement"}
    | {"AssumeGatherIndicesInBound", "GatherScatterIndicesBitpacked", "shape_assertion"}
    | {"X64SplitHigh", "X64SplitLow", "X64Combine", "MoveToHost", "MoveToDevice", "NopReturnToken"}
)
_THREEFRY_OPERATIONS = 117  # 20 rounds of an add, a rotation and a xor, and the key schedule


def _top_k(call: Call) -> int:
    return formulas.comparisons(call.operands[0].size, call.results[0][-1])


def _pallas_estimate(call: Call) -> Work:
    estimate = call.config["custom_call_config"]["cost_estimate"]
    return Work(*(int(estimate.get(k, 0)) for k in ("flops", "transcendentals", "bytes_accessed")))


RULES: dict[str, Rule] = {
    **cpu.RULES,
    **gpu.RULES,
    **linalg.RULES,
    **sparse.RULES,
    **dict.fromkeys(["TopK", "__gpu$TopK", "ApproxTopK", "mhlo.topk"], _top_k),
    **dict.fromkeys(
        ["mhlo.erf", "mhlo.tan"]
        + [f"{on}_{name}_ffi" for on in ("cpu", "cu", "hip") for name in ("lgamma", "digamma")],
        lambda call: Work(0, call.results[0].size),
    ),
    "PartialReduce": lambda call: call.operands[0].size,
    **dict.fromkeys(
        ["cu_threefry2x32_ffi", "hip_threefry2x32_ffi"],
        lambda call: _THREEFRY_OPERATIONS * call.results[0].size,
    ),
    "tpu_custom_call": _pallas_estimate,
}


def work_of(call: Call) -> Work | None:
    """None if no rule has the target, or if the call lacks what its rule needs."""
    if call.target in registered:
        answer = registered[call.target](call)
    elif call.target in FREE or call.target.startswith("xla.sdy."):
        return NOTHING
    else:
        try:
            answer = RULES[call.target](call)
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError):
            return None
    if answer is None:
        return None
    work = _as_work(answer, f"The rule for {call.target}")
    return work if work.bytes_accessed else replace(work, bytes_accessed=_bytes(call))


def _as_work(answer: Any, who: str) -> Work:
    names = Work.__match_args__
    if isinstance(answer, Mapping):
        if wrong := answer.keys() - set(names):
            raise ValueError(f"{who} gave {wrong.pop()!r}. The figures are: {', '.join(names)}.")
    elif hasattr(answer, "flops"):
        answer = {name: getattr(answer, name, 0) for name in names}
    else:
        answer = {"flops": answer}
    return Work(**{name: as_count(x, f"{who}: {name}") for name, x in answer.items()})


def _bytes(call: Call) -> int:
    results = call.results
    is_cuda = call.target.startswith(("__cu", "xla.gpu."))
    if is_cuda and len(results) > 1 and results[-1].ndim == 1 and results[-1].dtype.itemsize == 1:
        results = results[:-1]  # a workspace, of which the library may use little
    return sum(array.nbytes for array in (*call.operands, *results))
