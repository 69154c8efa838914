"""Storing a rewritten jaxpr for another process, which will have traced the same original."""

import hashlib
import io
import marshal
import pickle
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax._src import core, literals
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.extend import random

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, is_jaxpr
from cliffless.compat.tags import Tag

_MOST_CONSTANT_BYTES = 2**25
_BY_VALUE = 2  # later versions of `marshal` also record which strings are shared
_PLAIN = {int, str, bool, type(None)}
_OF_A_TYPE = "shape", "dtype", "weak_type", "sharding", "manual_axis_type", "memory_space", "layout"
# These only steer differentiation, which is over.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}
_GENERATORS = {
    each.name: each
    for each in (random.threefry_prng_impl, random.rbg_prng_impl, random.unsafe_rbg_prng_impl)
}


class Unstorable(Exception):
    """The program holds something, such as a callback, that only this process can identify."""


class Original:
    """A jaxpr's parts in an order that any process finds, and a digest of all that passes see.

    What is stored refers to the parts by position, so it gets the other process's own variables,
    constants, rules and source lines.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._parts: list[Any] = []
        self._eqns: list[Eqn] = []
        self._by_identity: dict[int, int] = {}
        self._by_value: dict[Any, int] = {}
        self._described: list[Any] = []
        self._constant_bytes = 0
        self._number(jaxpr)
        self.digest = hashlib.sha256(marshal.dumps(self._described, _BY_VALUE)).hexdigest()

    def dumps(self, rewritten: Jaxpr) -> bytes:
        places: dict[int, Any] = {id(part): number for number, part in enumerate(self._parts)}
        for number, eqn in enumerate(self._eqns):
            places[id(eqn)] = "eqn", number
            places[id(eqn.source_info.traceback)] = "traceback", number
        places.pop(id(None), None)
        file = io.BytesIO()
        try:
            _Pickler(file, places).dump(rewritten)
        except (pickle.PicklingError, TypeError, AttributeError, NotImplementedError) as error:
            raise Unstorable(error) from error
        return file.getvalue()

    def loads(self, stored: bytes) -> Jaxpr:
        def part_at(place: Any) -> Any:
            if isinstance(place, int):
                return self._parts[place]
            eqn = self._eqns[place[1]]
            return eqn if place[0] == "eqn" else eqn.source_info.traceback

        reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(part_at)})
        return reader(io.BytesIO(stored)).load()

    def _add(self, part: Any, description: Any) -> int:
        self._parts.append(part)
        self._described.append(description)
        self._by_identity[id(part)] = len(self._parts) - 1
        return len(self._parts) - 1

    def _number(self, part: Any) -> int:
        if (number := self._by_identity.get(id(part))) is not None:
            return number
        if isinstance(part, Var):
            return self._add(part, self._number(part.aval))
        if is_jaxpr(part):
            return self._add(part, self._jaxpr(part))
        if isinstance(part, np.ndarray | np.generic | jax.Array | literals.TypedNdArray):
            return self._add(part, self._array(part))
        try:
            key = type(part), part
            if key not in self._by_value:
                self._by_value[key] = self._add(part, _text(part))
        except TypeError:
            return self._add(part, _text(part))
        return self._by_value[key]

    def _jaxpr(self, jaxpr: Jaxpr) -> Any:
        if jaxpr.effects:
            raise Unstorable("effects")
        constants = list(map(self._parameter, getattr(jaxpr, "consts", ())))
        inputs = [list(map(self._number, each)) for each in (jaxpr.constvars, jaxpr.invars)]
        eqns = list(map(self._equation, jaxpr.eqns))
        return constants, inputs, eqns, list(map(self._atom, jaxpr.outvars))

    def _equation(self, eqn: Eqn) -> Any:
        self._eqns.append(eqn)
        number, names = self._number, eqn.source_info.name_stack
        params = [
            (name, self._add(value, None) if name in _RULES else self._parameter(value))
            for name, value in eqn.params.items()
        ]
        atoms = list(map(self._atom, eqn.invars)), list(map(number, eqn.outvars))
        return number(eqn.primitive), number(eqn.ctx), names.stack and str(names), params, atoms

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Var):
            return self._number(atom)
        return self._number(atom.aval), self._parameter(atom.val)

    def _parameter(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, int | float | complex):
            return repr(value)
        if _is_a_generator(value):
            return "generator", value.name
        if isinstance(value, tuple | list):
            return type(value).__name__, list(map(self._parameter, value))
        if type(value) is Tag:
            return self._add(value, (str(value), sorted(value.rewriter.disabled))), ()
        return self._number(value), ()

    def _array(self, array: Any) -> Any:
        is_split = isinstance(array, jax.Array) and len(array.sharding.device_set) > 1
        self._constant_bytes += array.size * array.dtype.itemsize
        if is_split or self._constant_bytes > _MOST_CONSTANT_BYTES:
            raise Unstorable("large constants")
        is_a_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(array) if is_a_key else array).tobytes()
        return type(array).__name__, str(array.dtype), array.shape, hashlib.sha256(data).digest()


def _text(part: Any) -> str:
    fields = [getattr(part, name, None) for name in _OF_A_TYPE] * isinstance(part, core.ShapedArray)
    text = repr((type(part), part, fields))
    if " at 0x" in text or (callable(part) and not isinstance(part, type | jax.sharding.Mesh)):
        raise Unstorable(text)
    return text


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, places: dict[int, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = places

    def persistent_id(self, value: Any) -> Any:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, core.Primitive):
            if _primitive(value.name) is not value:
                raise pickle.PicklingError(f"{value.name} is not the only primitive of that name")
            return _primitive, (value.name,)
        if isinstance(value, xla_client.Traceback):  # of a line of our own
            return _same, (None,)
        if _is_a_generator(value):
            return _generator, (value.name,)
        if isinstance(value, Future):
            return _same, (value.result(),)
        if isinstance(value, literals.TypedNdArray):
            return literals.TypedNdArray, (np.asarray(value), value.aval)
        if isinstance(value, core.JaxprEqnContext):
            names = (n for n in value.__slots__ if n != "__weakref__" and hasattr(value, n))
            return _context, ({name: getattr(value, name) for name in names},)
        return NotImplemented


def _primitive(name: str) -> Any:
    tables = mlir._lowerings, mlir._platform_specific_lowerings["cpu"]
    return next((each for table in tables for each in table if each.name == name), None)


def _is_a_generator(value: Any) -> bool:
    """One of JAX's own for random numbers, which is a tuple of functions."""
    return isinstance(value, tuple) and _GENERATORS.get(getattr(value, "name", "")) is value


def _generator(name: str) -> Any:
    return _GENERATORS[name]


def _same(value: Any) -> Any:
    return value


def _context(fields: dict[str, Any]) -> Any:
    context = object.__new__(core.JaxprEqnContext)
    for name, value in fields.items():
        object.__setattr__(context, name, value)
    return context
