"""Where each row of an array comes from, through slices, pads and joins along one axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from cliffless.compat.jaxprs import Atom


class Piece(NamedTuple):
    """The rows at `places` are those of the `source` at `first`, `first + step` and so on."""

    places: range
    source: Atom
    first: int = 0
    step: int = 0

    def at(self, places: range) -> "Piece":
        """The part of it at some of its places."""
        first = self.first + self.places.index(places[0]) * self.step
        return Piece(places, self.source, first, places.step // self.places.step * self.step)


Rows: TypeAlias = list[Piece]  # between them they hold each place once


def common(one: range, other: range) -> range:
    """The numbers in both. Ranges here always ascend."""
    step = math.lcm(one.step, other.step)
    later = one[max(0, -((one.start - other.start) // one.step)) :][: step // one.step]
    first = next((place for place in later if place in other), None)
    return range(0) if first is None else range(first, min(one.stop, other.stop), step)


def sliced(rows: Rows, taken: range) -> Rows:
    def renumbered(piece: Piece) -> Piece:
        places = piece.places
        start, stop = taken.index(places[0]), taken.index(places[-1]) + 1
        return piece._replace(places=range(start, stop, places.step // taken.step))

    return [renumbered(each.at(both)) for each in rows if (both := common(each.places, taken))]


def spread(rows: Rows, start: int, stride: int = 1) -> Rows:
    def moved(places: range) -> range:
        first, last = start + places[0] * stride, start + places[-1] * stride
        return range(first, last + 1, places.step * stride)

    return [each._replace(places=moved(each.places)) for each in rows]


def reversed_rows(rows: Rows, length: int) -> Rows:
    def turned(piece: Piece) -> Piece:
        places, last = piece.places, piece.first + (len(piece.places) - 1) * piece.step
        mirrored = range(length - 1 - places[-1], length - places[0], places.step)
        return Piece(mirrored, piece.source, last, -piece.step)

    return list(map(turned, rows))


def padded(rows: Rows, length: int, widths: Sequence[int], filler: Atom) -> Rows:
    low, high, gap = map(int, widths)
    end = low + max(0, length + (length - 1) * gap)
    between = (range(low + offset, end, gap + 1) for offset in range(1, gap + 1))
    empty = range(low), *between, range(end, end + high)
    whole = [*spread(rows, low, gap + 1), *(Piece(places, filler) for places in empty if places)]
    return sliced(whole, range(end + high))


def aligned(arrays: Sequence[Rows], length: int) -> Iterator[tuple[range, list[Piece]]]:
    """Cuts arrays of one length at the same places, so that each has one piece for each."""
    runs: list[tuple[range, list[Piece]]] = [(range(length), [])]
    for rows in arrays:
        runs = [
            (both, [*pieces, piece])
            for (places, pieces), piece in itertools.product(runs, rows)
            if (both := common(places, piece.places))
        ]
    return ((places, [piece.at(places) for piece in pieces]) for places, pieces in runs)
