import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cliffless.passes.reroll.repeats import Repeat, find_repeats


def naive_repeats(tokens, fewest):
    found = {}
    for period in range(1, len(tokens) // fewest + 1):
        start = 0
        for i in range(len(tokens) - period + 1):
            if i == len(tokens) - period or tokens[i] != tokens[i + period]:
                if i + period - start >= fewest * period:
                    found.setdefault((start, i + period), period)
                start = i + 1
    return {Repeat(start, stop, period) for (start, stop), period in found.items()}


patterns = st.recursive(
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    lambda inner: st.builds(lambda a, n, b: (a * n + b)[:400], inner, st.integers(1, 7), inner),
    max_leaves=8,
)


@settings(max_examples=300)
@given(patterns, st.integers(3, 5))
def test_finds_exactly_the_maximal_runs(tokens, fewest):
    found = find_repeats(np.array(tokens), fewest)
    assert len(found) == len(set(found))
    assert set(found) == naive_repeats(tokens, fewest)


def test_a_long_nest():
    tokens = np.array(([0, 1, 2] * 50 + [3]) * 1000)
    found = find_repeats(tokens, 8)
    assert Repeat(0, len(tokens), 151) in found
    assert len(found) == 1001
