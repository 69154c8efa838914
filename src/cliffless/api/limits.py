"""Refusing a module that would exhaust the memory, or the stack of MLIR's recursive parser."""

import re
import subprocess
import sys

import numpy as np

LARGEST_BYTES, DEEPEST_BRACKETS, LONGEST_ALIAS_CHAIN = 2**30, 200, 2000

_STRINGS_AND_ARROWS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*|->|>=|<=')
_ALIAS, _DEFINITION = (
    re.compile(r"[#!][\w$.-]+"),
    re.compile(r"^[ \t]*([#!][\w$.-]+)[ \t]*=(.*)", re.MULTILINE),
)
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"([{<")], _STEPS[list(b")]}>")] = 1, -1
_CHUNK = 2**24

_TRIAL = """
import sys
from cliffless.compat import modules
try:
    module = modules.parse_mlir(sys.stdin.buffer.read())
except Exception:
    sys.exit(0)
module.operation.get_asm(enable_debug_info=True, large_elements_limit=8)
pending = [(module.operation, 0)]
for op, depth in pending:
    if depth > int(sys.argv[1]):
        sys.exit(3)
    blocks = (block for region in op.regions for block in region.blocks)
    pending += [(inner.operation, depth + 1) for block in blocks for inner in block.operations]
"""


def problem_with_size(size: int) -> str | None:
    return (
        f"it is larger than the limit of {LARGEST_BYTES:,} bytes" if size > LARGEST_BYTES else None
    )


def problem_with_text(text: str) -> str | None:
    bare = _STRINGS_AND_ARROWS.sub("", text)
    codes, depth = np.frombuffer(bare.encode(errors="replace"), np.uint8), 0
    for start in range(0, len(codes), _CHUNK):
        depths = depth + np.cumsum(_STEPS[codes[start : start + _CHUNK]], dtype=np.int32)
        if depths.max() > DEEPEST_BRACKETS:
            row = 1 + np.count_nonzero(
                codes[: start + int(np.argmax(depths > DEEPEST_BRACKETS))] == ord("\n")
            )
            return f"line {row}: brackets are nested deeper than the limit of {DEEPEST_BRACKETS}"
        depth = int(depths[-1])
    chains: dict[str, int] = {}
    for found in _DEFINITION.finditer(bare):
        below = max((chains.get(name, 0) for name in _ALIAS.findall(found[2])), default=0)
        chains[found[1]] = below + max(1, sum(map(found[2].count, "([{<")) // 4)
        if below >= LONGEST_ALIAS_CHAIN:
            line = 1 + bare.count("\n", 0, found.start())
            return f"line {line}: aliases are nested deeper than the limit of {LONGEST_ALIAS_CHAIN}"
    return None


def problem_with_bytecode(source: bytes, environment: dict[str, str]) -> str | None:
    """Why it is unsafe to read, if it is. A child process tries, since nesting cannot be seen."""
    command = [sys.executable, "-P", "-c", _TRIAL, str(DEEPEST_BRACKETS // 2)]
    status = subprocess.run(command, input=source, capture_output=True, env=environment).returncode
    if status == 3:
        return f"regions are nested deeper than the limit of {DEEPEST_BRACKETS // 2}"
    return (
        "this MLIR bytecode is damaged, or nested too deeply for MLIR to read"
        if status < 0
        else None
    )
