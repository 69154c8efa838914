"""Values that are a contiguous part of a larger array."""

from collections.abc import Mapping
from dataclasses import dataclass

from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.compare import is_contiguous_slice
from cliffless.jaxpr.primitives import only_reshapes


@dataclass(frozen=True)
class Window:
    base: Atom
    start: tuple[int, ...]
    size: tuple[int, ...]


def cuts_windows(eqn: Eqn) -> bool:
    return eqn.primitive.name in ("unstack", "split") or is_contiguous_slice(eqn)


def windows_cut_by(eqn: Eqn) -> list[Window]:
    """One window per output of an equation for which `cuts_windows` holds."""
    base = eqn.invars[0]
    if eqn.primitive.name == "slice":
        return [Window(base, tuple(eqn.params["start_indices"]), shape_of(eqn.outvars[0]))]
    axis, shape = eqn.params["axis"], shape_of(base)
    before, after = (0,) * axis, (0,) * (len(shape) - axis - 1)
    windows, start = [], 0
    for size in map(int, eqn.params.get("sizes", [1] * len(eqn.outvars))):
        extent = (*shape[:axis], size, *shape[axis + 1 :])
        windows.append(Window(base, (*before, start, *after), extent))
        start += size
    return windows


class WindowFinder:
    """Traces a variable back, through reshapes, to the window whose elements it holds."""

    def __init__(self, producers: Mapping[Var, Eqn]) -> None:
        self._producers = producers
        self._windows: dict[Eqn, dict[Var, Window]] = {}

    def __call__(self, atom: Atom) -> Window | None:
        while isinstance(atom, Var) and (eqn := self._producers.get(atom)) is not None:
            if cuts_windows(eqn):
                if eqn not in self._windows:
                    self._windows[eqn] = dict(zip(eqn.outvars, windows_cut_by(eqn), strict=True))
                return self._windows[eqn][atom]
            if not only_reshapes(eqn):
                break
            atom = eqn.invars[0]
        return None
