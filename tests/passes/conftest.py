import jax
import pytest

from cliffless.compat import hook


@pytest.fixture(autouse=True)
def strictest_promotion(monkeypatch):
    """Every program is rewritten and lowered under it, though the tests write theirs freely."""

    def strictly(function):
        def run(*args):
            with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
                return function(*args)

        return run

    for name in ("_lower", "_before_differentiation"):
        monkeypatch.setattr(hook, name, strictly(getattr(hook, name)))
