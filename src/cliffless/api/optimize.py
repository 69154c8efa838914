"""`optimize_stablehlo`, and the forms in which a module is read and written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cliffless.api import engine
from cliffless.jaxpr.findings import Finding

PLATFORMS, FORMS = ("cpu", "gpu", "tpu"), ("text", "bytecode", "vhlo")


def optimize_stablehlo(
    module: Any,
    *,
    platform: str,
    keep: str | Sequence[str] = (),
    round_trip: bool = False,
    disable: str | Iterable[str] = (),
    strict: bool = False,
    findings: list[Finding] | None = None,
) -> str:
    """Apply the portable passes to a StableHLO module, and return it as text.

    ```python
    text = cliffless.optimize_stablehlo(exported.mlir_module(), platform="tpu", keep=["0[:100]"])
    ```

    Args:
        module: Text, MLIR bytecode, a portable artifact, or an MLIR module, which is not changed.
        platform: "cpu", "gpu" or "tpu".
        keep: The parts of the entry point's results that are used, such as "0[:100]".
        round_trip: Import and lower each function even if no pass fires, to check the importer.
        disable: Passes to skip.
        strict: Raise if a pass fails, instead of warning.
        findings: A list that gets what was done or declined.

    Text on which nothing fires is returned as it was. Bad input raises `ValueError`.
    """
    options = Options(
        platform, [keep] if isinstance(keep, str) else list(keep), round_trip, disable, strict
    )
    outcome = optimise(module, options, "<module>")
    if findings is not None:
        findings += outcome.findings
    return outcome.text()


@dataclass(frozen=True)
class Options:
    platform: str
    keep: Sequence[str] = ()
    round_trip: bool = False
    disable: str | Iterable[str] = ()
    strict: bool = False

    def __post_init__(self) -> None:
        if self.platform not in PLATFORMS:
            raise ValueError(
                f"Unknown platform {self.platform!r}. The platforms are: {', '.join(PLATFORMS)}."
            )
        if not all(isinstance(each, str) for each in self.keep):
            raise TypeError(f"keep takes texts such as '0[:100]', not {self.keep!r}.")


def optimise(module: Any, options: Options, name: str) -> Any:
    """An `optimising.Outcome`."""
    pipeline = engine.make_pipeline(options.disable, options.strict)
    engine.require_internals()
    return engine.optimising.optimise(module, options, pipeline, name)
