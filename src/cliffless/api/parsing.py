"""Reading a module that a user brings: HLO text, or StableHLO as text, bytecode or an artifact."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from cliffless.compat import modules
from cliffless.compat.lowered import partitions_of

_BYTECODE = b"ML\xefR"
_HLO_START = re.compile(r"^[ \t]*HloModule\b", re.MULTILINE)
_HLO_ENTRY = re.compile(r"^[ \t]*ENTRY\b", re.MULTILINE)
_MLIR_START = re.compile(
    r'^[ \t]*(module\b|"builtin\.module"|"?func\.func\b|func (\w+ )?@|[#!]\w+ = )', re.MULTILINE
)
_FOOTER = re.compile(r"^.*\*\*\* End .*\*\*\*\s*\Z", re.MULTILINE)
_SCHEDULED = "is_scheduled=true"
_POSITION = re.compile(r"(\d+):(\d+)\)?: (?:error: )?(.*)")
_LONGEST_CAUSE = 160
# How to know each old spelling, in the operation that MLIR refuses, and what to write now.
_OUTDATED = {
    r"\b{name} ?= ?dense<": "sizes and axes are now `array<i64: ...>`, not `dense<...>`",
    r'\A.*#stablehlo<"': "enumerations no longer have quotes",
    r"\A\s*func (\w+ )?@": "`func` is now `func.func`",
}
_WANTS_AN_ARRAY = re.compile(r"attribute [`'](\w+).* (dense array attribute|property conversion)")


class ModuleError(ValueError):
    """Its message is one line, with the cause and, where there is one, the position."""


@dataclass(frozen=True)
class Hlo:
    serialised: bytes
    devices: int
    is_scheduled: bool = False
    is_abridged: bool = False  # its text left out the entries of long constants


def is_bytecode(source: str | bytes) -> bool:
    return isinstance(source, bytes) and source.startswith(_BYTECODE)


def parse(source: str | bytes) -> Hlo | Any:
    """An `Hlo`, or an MLIR module. What a user brings goes through `reading.read`."""
    if is_bytecode(source):
        try:
            return modules.parse_mlir(source)
        except (modules.MlirError, RuntimeError, ValueError) as error:
            problem = f"this MLIR bytecode of {len(source):,} bytes is cut short or damaged"
            raise ModuleError(f"{problem}: {cause_of(error)}") from None
    text = re.sub(r"\r\n?", "\n", decoded(source)).removeprefix("\ufeff")
    if not text.strip():
        raise ModuleError("it is empty")
    if start := _HLO_START.search(text):
        return _parse_hlo(_from(start, text))
    if start := _MLIR_START.search(text):
        return _parse_stablehlo(_from(start, text))
    if _HLO_ENTRY.search(text):
        return _parse_hlo(text)
    line = text[: len(text) - len(text.lstrip())].count("\n") + 1
    found = text.strip().partition("\n")[0][:40]
    raise ModuleError(f"line {line}: expected HLO or StableHLO, and found {found!r}")


def as_hlo(module: Any) -> Hlo:
    """An MLIR module as it is written."""
    try:
        return Hlo(modules.mlir_to_hlo(module), partitions_of(module))
    except (RuntimeError, ValueError) as error:
        cause = re.sub(r"^[A-Z_]+: (\S*: )?(error: )?", "", str(error).partition("\n")[0])
        raise ModuleError(
            f"XLA cannot take this module: {cause[:_LONGEST_CAUSE].rstrip('. ')}"
        ) from None


def decoded(source: str | bytes) -> str:
    if isinstance(source, str):
        return source
    is_wide = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    try:
        return source.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError as error:
        raise ModuleError(f"byte {error.start}: this is not text, and not MLIR bytecode") from None


def _from(start: re.Match[str], text: str) -> str:
    """Without a dump's header and footer. Blank lines keep the positions true."""
    return "\n" * text.count("\n", 0, start.start()) + _FOOTER.sub("", text[start.start() :])


def _parse_hlo(text: str) -> Hlo:
    header = text.lstrip().partition("\n")[0]
    # The parser would take the last whole computation of a truncated dump as its entry.
    if "entry_computation_layout" in header and not _HLO_ENTRY.search(text):
        last = text.rstrip().count("\n") + 1
        raise ModuleError(f"line {last}: the module is cut short before its ENTRY computation")
    try:
        # The parser aborts the process on some of the TPU compiler's schedules. The order of the
        # instructions says the same.
        serialised = modules.parse_hlo(text.replace(_SCHEDULED, "is_scheduled=false", 1))
    except (RuntimeError, ValueError) as error:
        raise ModuleError(_located(error, text)) from None
    devices = 1
    for count in re.findall(r"\b(?:num_partitions|replica_count)=(\d+)", header):
        devices *= max(1, int(count))
    return Hlo(serialised, devices, _SCHEDULED in header, "{...}" in text)


def _parse_stablehlo(text: str) -> Any:
    try:
        return modules.parse_mlir(text)
    except (modules.MlirError, RuntimeError, ValueError) as error:
        raise ModuleError(_outdated(error, text) or _located(error, text)) from None


def _outdated(error: Exception, text: str) -> str | None:
    """Text has no promise of stability, and MLIR does not say that it was once right."""
    if (found := _POSITION.search(str(error))) is None:
        return None
    line, wanted = int(found[1]), _WANTS_AN_ARRAY.search(found[3])
    # MLIR points at an operation's first line, and its attributes may follow its regions.
    rest = text.split("\n", line - 1)[-1]
    for spelling, advice in _OUTDATED.items():
        if re.search(spelling.format(name=wanted[1] if wanted else "(?!)"), rest):
            return f"line {line}: this syntax is outdated: {advice}. Export the module again"
    return None


def _located(error: Exception, text: str) -> str:
    found = _POSITION.findall(str(error))
    if not found:
        return cause_of(error)
    line, column, cause = found[0]
    is_at_end = int(line) > text.rstrip().count("\n")
    hint = "; is the module cut short?" * is_at_end
    return f"line {line}, column {column}: {cause[:_LONGEST_CAUSE].rstrip('. ')}{hint}"


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split())[:_LONGEST_CAUSE]
