"""What a pass knows about the jaxpr that it is given."""

from dataclasses import dataclass
from typing import Any

from cliffless.compat.gpus import Gpu
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.tags import Lowering
from cliffless.jaxpr.sharding import Placement, Splits, argument_placements

_GPU_PLATFORMS = {"cuda", "rocm", "gpu"}


@dataclass(frozen=True)
class Context:
    """The target, and the facts about this jaxpr's inputs. Sub-jaxprs get an adjusted copy.

    Attributes:
        platform: "cpu", "gpu" or "tpu". A module for several platforms counts as its accelerator.
        portable: The output must be plain StableHLO.
        mesh: The device mesh, if there is one.
        shardings: The inputs' shardings, which are known only for a whole program.
        split_axes: Per input, how its axes are split across devices. None when XLA will not
            partition this jaxpr, on one device or inside a fully manual `shard_map`.
        donated: Positions of the inputs whose memory may be overwritten.
        in_loop: The jaxpr runs once per step of an enclosing loop.
        in_long_loop: The outermost such loop has a body of many equations.
        inlinable: The jaxpr is the body of a call that `calls.flatten` opens.
        in_kernel: The jaxpr is in a Pallas kernel that a back end compiles.
        is_early: JAX is still to differentiate the jaxpr.
        disabled: Names of the passes that must leave this jaxpr alone.
        strict: Each step checks its own output.
        gpu: The target, if it is an NVIDIA GPU.
        extra_memory: The bytes that the user lets rolling add, beyond the usual allowance.
    """

    platform: str = "cpu"
    portable: bool = False
    mesh: Any = None
    shardings: tuple[Any, ...] | None = None
    split_axes: tuple[Placement, ...] | None = None
    donated: frozenset[int] = frozenset()
    in_loop: bool = False
    in_long_loop: bool = False
    inlinable: bool = False
    in_kernel: bool = False
    is_early: bool = False
    disabled: frozenset[str] = frozenset()
    strict: bool = False
    gpu: Gpu | None = None
    extra_memory: int = 0

    @property
    def partitioned(self) -> bool:
        return self.split_axes is not None

    def splits_in(self, jaxpr: Jaxpr) -> Splits | None:
        return None if self.split_axes is None else Splits(jaxpr, self.split_axes)


def platform_among(names: tuple[str, ...]) -> str:
    accelerator = next((name for name in names if name != "cpu"), "cpu")
    return "gpu" if accelerator in _GPU_PLATFORMS else accelerator


def program_context(
    jaxpr: Jaxpr, lowering: Lowering, disabled: frozenset[str], strict: bool, extra_memory: int
) -> Context:
    return Context(
        platform=platform_among(lowering.platforms),
        portable=lowering.for_export or len(lowering.platforms) > 1,
        mesh=lowering.mesh,
        shardings=lowering.shardings,
        split_axes=argument_placements(jaxpr, lowering.shardings) if lowering.partitioned else None,
        donated=frozenset(i for i, donated in enumerate(lowering.donated) if donated),
        disabled=disabled,
        strict=strict,
        gpu=lowering.gpu,
        extra_memory=extra_memory,
    )
