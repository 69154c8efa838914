import pytest

from cliffless.passes.array_ops import frames, groups, parts
from cliffless.perf import xla_arrays


@pytest.fixture
def everything_is_slow(monkeypatch):
    """XLA is taken to be so slow that small arrays get the forms of large ones."""
    monkeypatch.setattr(xla_arrays, "NANOSECOND", 1.0)
    monkeypatch.setattr(groups, "FEWEST_PAIRS", 256)
    monkeypatch.setattr(frames, "_FEWEST_ENTRIES", 64)
    monkeypatch.setattr(parts, "_BLOCK", 128)
