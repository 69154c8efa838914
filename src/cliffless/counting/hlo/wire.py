"""The fields of a serialised protocol buffer.

jaxlib parses HLO, but hands Python the attributes of an instruction only in this form, and ships no
schema for a protobuf library to use.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LENGTH_DELIMITED, _LONGEST_VARINT = 2, 10
_FIXED_BYTES = {1: 8, 5: 4}


class Message:
    """An absent field has its default, as in proto3."""

    __slots__ = ("_fields",)

    def __init__(self, data: bytes = b"") -> None:
        fields: dict[int, list[Any]] = {}
        at, end = 0, len(data)
        while at < end:
            key, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            value: Any
            if key & 7 in _FIXED_BYTES:
                value = data[at : (at := at + _FIXED_BYTES[key & 7])]
            else:
                value, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
                if key & 7 == _LENGTH_DELIMITED:
                    value = data[at : (at := at + value)]
            fields.setdefault(key >> 3, []).append(value)
        self._fields = fields

    def integer(self, field: int) -> int:
        return _signed(self._fields[field][-1]) if field in self._fields else 0

    def integers(self, field: int) -> list[int]:
        return unpacked(self.data(field))

    def data(self, field: int) -> bytes:
        return self._fields[field][-1] if field in self._fields else b""

    def repeated(self, field: int) -> list[bytes]:
        return self._fields.get(field, [])

    def text(self, field: int) -> str:
        return self.data(field).decode(errors="replace")

    def message(self, field: int) -> "Message":
        return Message(self.data(field))

    def messages(self, field: int) -> list["Message"]:
        return [*map(Message, self.repeated(field))]


def unpacked(packed: bytes) -> list[int]:
    values, value, shift = [], 0, 0
    for byte in packed:
        if byte < 128:
            values.append(_signed(value | byte << shift))
            value = shift = 0
        else:
            value, shift = value | (byte & 127) << shift, shift + 7
    return values


def columns(
    messages: Sequence[bytes], integers: Sequence[int], delimited: Sequence[int]
) -> list[list[Any]]:
    """These fields of every message. The messages are all read in step, by NumPy."""
    data = b"".join([*messages, bytes(_LONGEST_VARINT)])
    codes, lengths = np.frombuffer(data, np.uint8), np.array([*map(len, messages)], np.int64)
    ends = lengths.cumsum()
    rows, at = np.arange(len(messages)), ends - lengths
    numbers = np.zeros((len(integers), len(messages)), np.int64)
    spans = np.zeros((len(delimited), 2, len(messages)), np.int64)
    while (goes_on := at < ends[rows]).any():
        rows, (keys, after_key) = rows[goes_on], _varints(codes, at[goes_on])
        values, starts = _varints(codes, after_key)
        at = starts + values * (keys & 7 == _LENGTH_DELIMITED)
        for kind, size in _FIXED_BYTES.items():
            at = np.where(keys & 7 == kind, after_key + size, at)
        for field, column in zip(integers, numbers, strict=True):
            found = keys >> 3 == field
            column[rows[found]] = values[found]
        for field, span in zip(delimited, spans, strict=True):
            found = keys >> 3 == field
            span[:, rows[found]] = starts[found], at[found]
    slices = ([data[a:b] for a, b in zip(*span, strict=True)] for span in spans.tolist())
    return [*numbers.tolist(), *slices]


def _varints(codes: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, after, rows = np.zeros_like(at), at.copy(), np.arange(len(at))
    for shift in range(0, 7 * _LONGEST_VARINT, 7):
        digits = codes[after[rows]].astype(np.int64)
        values[rows] |= (digits & 127) << shift
        after[rows] += 1
        if not len(rows := rows[digits >= 128]):
            break
    return values, after


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) >= 128:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
    return value | byte << shift, at + 1


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
