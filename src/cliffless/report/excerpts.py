"""The line of the user's code that a report quotes."""

import contextlib
import io
import linecache
import tokenize

_LONGEST_LINE = 200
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
