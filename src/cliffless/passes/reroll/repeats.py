"""Finding runs of a repeating pattern in a sequence of integers, in O(n log² n) time.

Inside a run of period p, any window of at least p tokens last occurred exactly p places earlier.
So for windows of 1, 2, 4, ... tokens, number the windows (each from two halves, as in a suffix
array), and look for stretches where the distance to the previous occurrence stays the same.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Repeat:
    """tokens[i] == tokens[i + period] throughout [start, stop). The last copy may be partial."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:
        return (self.stop - self.start) // self.period


def find_repeats(tokens: np.ndarray, fewest: int) -> list[Repeat]:
    """Every maximal run with at least `fewest` copies (3 or more), at its shortest period."""
    repeats: list[Repeat] = []
    windows, width = tokens.astype(np.int64), 1
    while (width // 2 + 1) * fewest <= len(tokens):
        order = np.argsort(windows, kind="stable")
        same = windows[order[1:]] == windows[order[:-1]]
        if not same.any():
            break
        distance = np.zeros(len(windows), np.int64)
        distance[order[1:][same]] = (order[1:] - order[:-1])[same]
        edges = np.flatnonzero(np.diff(distance, prepend=-1, append=-1))
        periods = distance[edges[:-1]]
        starts, stops = edges[:-1] - periods, edges[1:] + width - 1
        # Each period is reported at one width only.
        found = (periods > width // 2) & (periods <= width) & (stops - starts >= fewest * periods)
        repeats += map(
            Repeat, starts[found].tolist(), stops[found].tolist(), periods[found].tolist()
        )

        ranks = np.zeros(len(windows), np.int64)
        ranks[order[1:]] = np.cumsum(~same)
        windows, width = ranks[:-width] * len(tokens) + ranks[width:], 2 * width
    return repeats
