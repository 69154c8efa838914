"""True totals for JAX's own `cost_analysis()`, under XLA's names for them."""

import re
import warnings
from collections.abc import Callable
from typing import Any

from cliffless.api import counting
from cliffless.compat.collector import collection_paused
from cliffless.counting.marks import ATTRIBUTE, KERNEL
from cliffless.counting.tally import tally
from cliffless.jaxpr.findings import CliffWarning

_TOTALS = ("flops", "transcendentals", "bytes accessed")
_OF_AN_OPERAND = re.compile(r"(bytes accessed|utilization)(\d+|out)\{.*\}")
_OPERANDS = 8  # that are listed even if no operation has so many
_OF_OPERANDS = [
    "bytes accessedout{}",
    *(f"{name}{i}{{}}" for name in ("bytes accessed", "utilization") for i in range(_OPERANDS)),
]


class Analysis(dict[str, float]):
    """What `cost_analysis` returns. A rewrite may leave fewer operands than XLA had keys for."""

    def __missing__(self, key: str) -> float:
        if isinstance(key, str) and _OF_AN_OPERAND.fullmatch(key):
            return 0.0
        raise KeyError(key)


def has_a_kernel(stage: Any) -> bool:
    return f'{ATTRIBUTE}="name={KERNEL}' in stage.as_text()


def cost_analysis(stage: Any, xlas_own: Callable[[], Any]) -> Any:
    """Of JAX's lowering or executable. As in stock JAX, the second is for one device."""
    try:
        return Analysis(_counted(stage, xlas_own))
    except NotImplementedError:  # JAX's way to say that a back end shows nothing
        raise
    except Exception as error:
        message = f"cliffless: counting failed, so this cost analysis is XLA's own ({error!r})."
        warnings.warn(message, CliffWarning, stacklevel=2)
        return xlas_own()


@collection_paused()
def _counted(stage: Any, xlas_own: Callable[[], Any]) -> dict[str, float]:
    is_lowering = hasattr(stage, "compile")
    program = counting.of_lowering(stage) if is_lowering else counting.of_executable(stage)
    copies = program.copies
    total = tally(program.tree(detailed=True), devices=copies)
    times = copies if is_lowering else 1
    totals = {
        key: float(round(getattr(total.work, key.replace(" ", "_")) * times)) for key in _TOTALS
    }
    return {
        **dict.fromkeys([*_TOTALS, *_OF_OPERANDS], 0.0),
        **_remaining(xlas_own),
        **{key: float(figure * times) for key, figure in total.details.items()},
        **totals,
        **({"unknown parts": float(len(total.unknown))} if total.unknown else {}),
    }


def _remaining(xlas_own: Callable[[], Any]) -> dict[str, float]:
    """Its keys. It keeps the figures that are not counted here, apart from a custom call's -1."""
    try:
        given = xlas_own()
    except NotImplementedError:
        return {}
    return {k: 0.0 if _OF_AN_OPERAND.fullmatch(k) else max(x, 0.0) for k, x in given.items()}
