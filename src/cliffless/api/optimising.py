"""Reading a module, rewriting it, and writing it in any of its forms."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cliffless.api import parsing, reading
from cliffless.api.parsing import ModuleError
from cliffless.compat import modules
from cliffless.compat.lowered import bytecode_of
from cliffless.jaxpr.findings import Finding
from cliffless.passes.pipeline import Pipeline
from cliffless.stablehlo.keep import narrow
from cliffless.stablehlo.rewrite import rewrite_module

if TYPE_CHECKING:
    from cliffless.api.optimize import Options

_ARTIFACT = re.compile(rb"ML\xefR.{1,9}?StableHLO_v(\d+\.\d+\.\d+)\0", re.DOTALL)


@dataclass(frozen=True)
class Outcome:
    source: str | bytes
    module: Any
    is_changed: bool
    findings: list[Finding]

    @property
    def form(self) -> str:
        """The form that the source had."""
        if not parsing.is_bytecode(self.source):
            return "text"
        return "vhlo" if self._version else "bytecode"

    @property
    def _version(self) -> str | None:
        found = _ARTIFACT.match(self.source) if isinstance(self.source, bytes) else None
        return found[1].decode() if found else None

    def text(self) -> str:
        """The module as text, with locations unless the source was text that had none."""
        given = parsing.decoded(self.source) if self.form == "text" else None
        if given is not None and not self.is_changed:
            return given.removeprefix("\ufeff")
        return (
            self.module.operation.get_asm(
                enable_debug_info=given is None or "loc(" in given
            ).rstrip()
            + "\n"
        )

    def written(self, form: str) -> bytes:
        """The module in a form. An artifact keeps its version, so that its readers can read it."""
        if form == self.form and not self.is_changed and isinstance(self.source, bytes):
            return self.source
        if form != "vhlo":
            return self.text().encode() if form == "text" else bytecode_of(self.module)
        try:
            return modules.portable_artifact(self.module, self._version)
        except (modules.MlirError, RuntimeError, ValueError) as error:
            raise ModuleError(
                f"it cannot be written as a portable artifact: {parsing.cause_of(error)}"
            ) from None


def optimise(given: Any, options: "Options", pipeline: Pipeline | None, name: str) -> Outcome:
    """Rewrites a module. Without a pipeline, only `keep` is applied."""
    if (source := reading.source_of(given)) is None:
        raise TypeError(
            f"optimize_stablehlo takes text, bytes or an MLIR module, not {type(given).__name__}."
        )
    module = _read(source, options)
    if pipeline is None:
        return Outcome(source, module, bool(options.keep), [])
    try:
        is_changed, findings = rewrite_module(
            module, pipeline, options.platform, name, options.round_trip
        )
    except Exception as error:
        pipeline.failed("rewriting the module", error)
        module, is_changed = _read(source, options), False
        findings = [Finding.failure("import", name, error)]
    return Outcome(source, module, is_changed or bool(options.keep), findings)


def _read(source: str | bytes, options: "Options") -> Any:
    module = reading.read(source)
    if isinstance(module, parsing.Hlo):
        kind = "compiled HLO" if module.is_scheduled else "HLO text"
        raise ModuleError(f"this is {kind}, XLA's own form, and only StableHLO can be optimised")
    with module.context:
        narrow(module, options.keep)
    return module
