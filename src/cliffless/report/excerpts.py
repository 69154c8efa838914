"""The lines of the user's code that a report quotes."""

import contextlib
import io
import linecache
import tokenize
from collections.abc import Iterable

_LONGEST_LINE, _CONTEXT = 200, 2
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def code_at(source: str) -> str:
    """The text of `file:line`, or "" if it cannot be read.

    What goes on beyond it is shown as `...`, inside the brackets that it leaves open.
    """
    file, _, line = source.rpartition(":")
    text = linecache.getline(file, int(line)).strip() if line.isdecimal() else ""
    shown, closers, end = text[:_LONGEST_LINE], list[str](), 0
    with contextlib.suppress(SyntaxError, tokenize.TokenError):  # it is only part of a statement
        for token in tokenize.generate_tokens(io.StringIO(shown).readline):
            if token.type == tokenize.COMMENT or not token.string:
                break
            end = token.end[1]
            if token.type == tokenize.OP and token.string in _CLOSERS:
                closers.append(_CLOSERS[token.string])
            elif token.type == tokenize.OP and closers[-1:] == [token.string]:
                closers.pop()
    if closers:
        return f"{shown[:end]}{' ' * (shown[end - 1] not in _CLOSERS)}...{''.join(closers[::-1])}"
    return shown + "..." * (shown != text)


def listings(sources: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """For each file that can be read, these lines and their neighbours, with their numbers."""
    wanted: dict[str, set[int]] = {}
    for file, _, line in (source.rpartition(":") for source in sources):
        if line.isdecimal() and linecache.getline(file, int(line)):
            around = range(int(line) - _CONTEXT, int(line) + _CONTEXT + 1)
            wanted.setdefault(file, set()).update(around)
    return {
        file: [
            (number, text.rstrip().expandtabs(4)[:_LONGEST_LINE])
            for number in sorted(numbers)
            if (text := linecache.getline(file, number))
        ]
        for file, numbers in wanted.items()
    }
