"""Tracing an opened loop again, on one device's share of its lanes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.codegen.ir import Axis
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.program import Body, Branching, Call, Loop, Node, Update
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import literal_value, shape_of
from cliffless.jaxpr.sharding import Split

_Values = dict[Var, Any]


class LocalProgram:
    """Traces a body on one shard. It is made and run inside the `shard_map`."""

    def __init__(self, lanes: Lanes, by_lane: Mapping[Axis, Split]) -> None:
        self._lanes, self._by_lane = lanes, by_lane
        # Asked for here, because it is an effect, which a kernel's body cannot have.
        self._shard = {split: lax.axis_index(split.names) for split in by_lane.values()}

    def run(self, body: Body, outer: _Values) -> list[Any]:
        values = dict(outer)
        for node in body.nodes:
            values.update(zip(node.outvars, self._node(node, values), strict=True))
        return self._read(body.results, values)

    def _splits(self, atom: Atom) -> dict[int, Split]:
        lanes = enumerate(self._lanes.of(atom))
        return {axis: self._by_lane[lane] for axis, lane in lanes if lane and lane in self._by_lane}

    def _narrowed(self, sizes: Sequence[int], atom: Atom) -> tuple[int, ...]:
        """Sizes along the atom's axes, where one that spans a split axis now spans a shard."""
        splits, shape = self._splits(atom), shape_of(atom)
        return tuple(
            size // splits[axis].shards if axis in splits and size == shape[axis] else size
            for axis, size in enumerate(sizes)
        )

    def _first(self, atom: Atom, axis: int) -> Any:
        """The position, in the whole, of this shard's first entry."""
        split = self._splits(atom)[axis]
        return self._shard[split] * np.int32(shape_of(atom)[axis] // split.shards)

    def _read(self, atoms: Sequence[Atom], values: _Values) -> list[Any]:
        return [self._constant(x) if isinstance(x, Literal) else values[x] for x in atoms]

    def _constant(self, literal: Literal) -> Any:
        is_plain = isinstance(aval_of(literal).dtype, np.dtype)
        value = literal_value(literal) if is_plain else literal.val
        sizes = self._narrowed(shape_of(literal), literal)
        for axis in self._splits(literal):
            value = lax.dynamic_slice_in_dim(value, self._first(literal, axis), sizes[axis], axis)
        return value

    def _node(self, node: Node, values: _Values) -> Sequence[Any]:
        if isinstance(node, Loop):
            return self._loop(node, values)
        if isinstance(node, Branching):
            branches = [partial(self.run, body, values) for body in node.bodies]
            return lax.switch(self._read([node.index], values)[0], branches)
        eqn = node.eqn if isinstance(node, Update | Call) else node
        results = eqn.primitive.bind(*self._read(eqn.invars, values), **self._params(eqn))
        if eqn.primitive.name == "iota" and eqn.params["dimension"] in self._splits(eqn.outvars[0]):
            results += self._first(eqn.outvars[0], eqn.params["dimension"]).astype(results.dtype)
        return results if eqn.primitive.multiple_results else [results]

    def _params(self, eqn: Eqn) -> dict[str, Any]:
        params = dict(eqn.params)
        for name in params.keys() & {"shape", "new_sizes"}:
            params[name] = self._narrowed(params[name], eqn.outvars[0])
        for name in params.keys() & {"limit_indices", "slice_sizes"}:
            params[name] = self._narrowed(params[name], eqn.invars[0])
        return params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})

    def _loop(self, loop: Loop, values: _Values) -> list[Any]:
        def run(body: Body, carries: Sequence[Any], rows: Sequence[Any] = ()) -> list[Any]:
            bound = zip((*loop.carries, *loop.rows), (*carries, *rows), strict=True)
            return self.run(body, values | dict(bound))

        def step(carries: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = run(loop.body, carries, rows)
            return results[: len(carries)], results[len(carries) :]

        initial, sequences = self._read(loop.initial, values), self._read(loop.sequences, values)
        if (test := loop.test) is not None:  # the body already holds the lanes that have finished
            return lax.while_loop(
                lambda carries: jnp.any(run(test, carries)[0]), partial(run, loop.body), initial
            )
        final, stacked = lax.scan(step, initial, sequences, loop.length, loop.reverse)
        return [*final, *stacked]
