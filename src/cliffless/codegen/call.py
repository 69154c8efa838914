"""A planned kernel, and the equation that calls it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cliffless.codegen.cpu import compiler, loader
from cliffless.codegen.cpu.handler import Routine, handler_module
from cliffless.codegen.cpu.host import host
from cliffless.compat.jaxprs import Atom, Eqn, ShapedArray, Var
from cliffless.compat.kernel_call import kernel_call


@dataclass(frozen=True)
class Launch:
    target: str
    attributes: Mapping[str, Any]

    def call(
        self, inputs: Sequence[Atom], outputs: Sequence[Var], in_place: dict[int, int], like: Eqn
    ) -> Eqn:
        return kernel_call(self.target, self.attributes, inputs, outputs, in_place, like=like)


@dataclass(frozen=True)
class Plan:
    """A kernel that has been decided on. A CPU's is not compiled until `call`.

    Attributes:
        in_place: For an input's position, that of the output that overwrites it.
        workspace_bytes: The size of a spare last result, which serves as scratch memory.
        expanded: The library calls that the kernel does itself.
        around: Given the call, the equations that take the loop's place.
        seconds, compile_seconds: Its estimated run time, and the time to make it.
    """

    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    in_place: dict[int, int]
    compile: Callable[[], Launch]
    description: str
    workspace_bytes: int = 0
    expanded: Sequence[Eqn] = ()
    around: Callable[[Eqn], Sequence[Eqn]] = lambda call: [call]
    seconds: float = 0
    compile_seconds: float = 0

    def call(self, like: Eqn) -> Eqn:
        outputs = list(self.outputs)
        if self.workspace_bytes:
            outputs.append(Var(ShapedArray((self.workspace_bytes,), np.dtype(np.uint8))))
        return self.compile().call(self.inputs, outputs, self.in_place, like)


class Replacement(NamedTuple):
    """What takes a loop's place, and the plan of each loop in that. The first describes all."""

    eqns: Sequence[Eqn]
    plans: Mapping[Eqn, Plan]


def cpu_launch(routine: Routine) -> Launch:
    carried = {f"{name}.{k}": x for name, its in routine.callees.items() for k, x in its.items()}
    return launch_of(handler_module(routine), **carried)


def launch_of(module_text: str, **attributes: Any) -> Launch:
    loader.check_loading()
    code = compiler.object_code(module_text, host())
    return Launch(loader.TARGET, {"code": code, "needs": host().needs, **attributes})


def describe(loop: Eqn, lanes: int) -> str:
    steps = f"{loop.params['length']} steps" if "length" in loop.params else "a while loop's steps"
    return f"{steps} run as one" if lanes == 1 else f"{steps} over {lanes} lanes run as one"
