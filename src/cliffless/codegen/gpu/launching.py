"""Launching PTX through XLA's own custom call, which needs no C++ and no registration."""

from dataclasses import replace

import numpy as np

from cliffless.codegen.call import Launch
from cliffless.codegen.gpu import toolkit
from cliffless.codegen.gpu.layout import Layout
from cliffless.codegen.gpu.ptx import Ptx, compile_ptx
from cliffless.compat.gpus import Gpu
from cliffless.perf.choice import Unfit

TARGET = "__gpu$xla.gpu.ptx"

_MOST_SPILLED_BYTES = 256  # a few spills stay in the first-level cache


def assembled(layout: Layout, capability: int) -> tuple[Ptx, toolkit.Usage | None]:
    """A layout's PTX, and what it uses. If unrolling makes it spill, it is not unrolled."""
    tried = []
    for each in (layout, replace(layout, keeps_loops=True)):
        ptx = compile_ptx(each, capability)
        usage = toolkit.assemble(ptx.text, ptx.capability)
        if usage is None or not usage.spilled_bytes:
            return ptx, usage
        tried.append((ptx, usage))
    return min(tried, key=lambda pair: pair[1].spilled_bytes)


def launch(layout: Layout, gpu: Gpu) -> Launch:
    """A layout's launch. It is assembled here first, as XLA takes any text for PTX."""
    ptx, usage = assembled(layout, gpu.capability)
    if usage is not None and usage.spilled_bytes > _MOST_SPILLED_BYTES:
        raise Unfit("device_limit", "a step does not fit in the registers")
    sizes = {f"{level}_{axis}": 1 for level in ("grid", "block") for axis in "xyz"}
    sizes |= {"grid_x": layout.blocks, "block_x": layout.threads, "shared_mem_bytes": 0}
    kernel = {"name": ptx.name, "kernel_type": "ptx", "kernel_data": ptx.text}
    return Launch(TARGET, kernel | {name: np.int32(size) for name, size in sizes.items()})
