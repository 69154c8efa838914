"""How the body of a rolled loop gets the values that come from outside it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cliffless.compat.jaxprs import Atom, Literal, Var, aval_of, row_aval
from cliffless.compat.references import is_reference
from cliffless.jaxpr.atoms import bytes_of, identity_of, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.sharding import WOULD_GATHER, Splits
from cliffless.jaxpr.windows import Window, WindowFinder

# A loop that reads under a sixteenth of an array gets that part alone, so that later passes can see
# that the rest is not used.
_SMALL_PART = 16


@dataclass(frozen=True)
class Outside:
    """What is known of the jaxpr around a loop."""

    constants: Mapping[Var, Any]
    window_of: WindowFinder
    splits: Splits | None
    is_early: bool


class Reads:
    """Collects a scan's invariants and sequences, each as (operand, variable in the body).

    A column is one operand's value at each step. `stacks` are those stacked at run time, and
    `repeated_bytes` is what tables of constants grow by, where steps share an entry.
    """

    def __init__(self, outside: Outside, before: Builder, body: Builder, reverse: bool) -> None:
        self._outside, self._before, self._body = outside, before, body
        self._order = slice(None, None, -1 if reverse else 1)
        self.invariants: dict[Hashable, tuple[Atom, Var]] = {}
        self.sequences: dict[Hashable, tuple[Atom, Var]] = {}
        self.stacks: list[Var] = []
        self.repeated_bytes = 0
        self._read: dict[Hashable, Atom] = {}

    def column(self, atoms: Sequence[Atom]) -> Atom:
        identities = tuple(map(identity_of, atoms))
        if len(set(identities)) == 1:
            return self.invariant(atoms[0])
        if is_reference(atoms[0]):
            raise Declined("effect", "the steps use different Refs")
        if (values := self._constant_values(atoms)) is not None:
            first = values[0].tobytes()
            if all(value.tobytes() == first for value in values):
                return self.invariant(atoms[0])
            self.repeated_bytes += (len(atoms) - len(set(identities))) * bytes_of(atoms[0])
            return self.table(np.stack(values))
        if (windows := self._windows_of_one_array(atoms)) is not None:
            key = id(windows[0].base), windows[0].size, tuple(window.start for window in windows)
            if key not in self._read:
                self._read[key] = self.windows(windows, lambda: self.invariant(windows[0].base))
            return self._body.reshape(self._read[key], shape_of(atoms[0]))
        if identities not in self.sequences:
            stacked = self._before.stack(atoms[self._order])
            self.stacks.append(stacked)
            self.sequences[identities] = stacked, Var(atoms[0].aval)
        return self.sequences[identities][1]

    def invariant(self, atom: Atom) -> Atom:
        if isinstance(atom, Literal) and not shape_of(atom):
            return atom
        return self.invariants.setdefault(identity_of(atom), (atom, Var(atom.aval)))[1]

    def table(self, values: np.ndarray) -> Var:
        """The body's variable for a constant that takes these values in turn."""
        key = values.dtype, values.shape, values.tobytes()
        if key not in self.sequences:
            table = self._before.constant(np.ascontiguousarray(values[self._order]))
            self.sequences[key] = table, Var(row_aval(table.aval))
        return self.sequences[key][1]

    def windows(self, windows: Sequence[Window], in_body: Callable[[], Atom]) -> Atom:
        """One window per step, up to a reshape. `in_body` gives the array they are cut from."""
        base, size = windows[0].base, windows[0].size
        starts = np.array([window.start for window in windows])
        moving = np.flatnonzero((starts != starts[0]).any(axis=0)).tolist()
        if self._outside.splits is not None and not self._outside.splits[base].isdisjoint(moving):
            raise Declined("sharding", WOULD_GATHER)
        shape, first = shape_of(base), starts.min(axis=0)
        hull = starts.max(axis=0) - first + size
        most = min(math.prod(shape) / _SMALL_PART, 2 * len(windows) * math.prod(size))
        if all(window.base is base for window in windows) and math.prod(hull.tolist()) < most:
            corners = first.tolist(), (first + hull).tolist()
            part = self._before.apply(lambda x: jax.lax.slice(x, *corners), base)
            inside = [Window(part, tuple(start), size) for start in (starts - first).tolist()]
            return self.windows(inside, lambda: self.invariant(part))
        if (
            all(window.base is base for window in windows)
            and shape == (len(windows), *size[1:])
            and starts[self._order, 0].tolist() == list(range(len(windows)))
        ):
            return self.sequences.setdefault(identity_of(base), (base, Var(row_aval(base.aval))))[1]

        if self._outside.is_early and jnp.issubdtype(aval_of(base).dtype, jnp.inexact):
            return self._as_sequence(windows, starts[self._order], moving)

        index_type = np.int32 if max(shape) < 2**31 else np.int64
        fixed = [0 if axis in moving else int(start) for axis, start in enumerate(starts[0])]

        def read(array: jax.Array, *offsets: jax.Array) -> jax.Array:
            given = dict(zip(moving, offsets, strict=True))
            corner: Any = [given.get(axis, index_type(0)) for axis in range(len(shape))]
            extent = [(size if axis in given else shape)[axis] for axis in range(len(shape))]
            strip = jax.lax.dynamic_slice(array, corner, extent, allow_negative_indices=False)
            if strip.shape == size:
                return strip
            return jax.lax.slice(strip, fixed, np.add(fixed, size).tolist())

        offsets = [self.table(starts[:, axis].astype(index_type)) for axis in moving]
        return self._body.apply(read, in_body(), *offsets)

    def _as_sequence(
        self, windows: Sequence[Window], starts: np.ndarray, moving: list[int]
    ) -> Atom:
        """The gradient of a read at a moving offset would add a whole array at each step."""
        base, size, axis = windows[0].base, windows[0].size, moving[0]
        strides = set(np.diff(starts[:, axis]).tolist())
        if len(moving) > 1 or strides != {size[axis]} or any(w.base is not base for w in windows):
            raise Declined(
                "gradient", "their gradient would take quadratic time; put `grad` inside the jit"
            )

        def rows(array: jax.Array) -> jax.Array:
            part = jax.lax.slice(array, starts[0].tolist(), (starts[-1] + size).tolist())
            return jnp.moveaxis(part.reshape(*size[:axis], len(windows), *size[axis:]), axis, 0)

        sequence = self._before.apply(rows, base)
        return self.sequences.setdefault(
            identity_of(sequence), (sequence, Var(row_aval(sequence.aval)))
        )[1]

    def _constant_values(self, atoms: Sequence[Atom]) -> list[np.ndarray] | None:
        dtype = aval_of(atoms[0]).dtype
        values = [
            a.val if isinstance(a, Literal) else self._outside.constants.get(a) for a in atoms
        ]
        if not isinstance(dtype, np.dtype) or not all(map(_is_on_host, values)):
            return None
        return [np.asarray(value, dtype) for value in values]

    def _windows_of_one_array(self, atoms: Sequence[Atom]) -> list[Window] | None:
        windows = [window for window in map(self._outside.window_of, atoms) if window is not None]
        if len(windows) == len(atoms) and len({(id(w.base), w.size) for w in windows}) == 1:
            return windows
        return None


def _is_on_host(value: Any) -> bool:
    """Whether the value is a constant that can be read without gathering it from devices."""
    if isinstance(value, jax.Array):
        return len(value.sharding.device_set) == 1
    return isinstance(value, np.ndarray | np.generic | bool | int | float | complex)
