"""Whether any pass may call generated code here."""

from cliffless.codegen.cpu.loader import check_loading
from cliffless.codegen.gpu.ptx import OLDEST_CAPABILITY
from cliffless.codegen.llvm.library import check_llvm_loaded
from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.passes.forms import FEWEST_STEPS

_WIDE, _FEWEST_WIDE_STEPS = 2**17, 3  # as a search in a short table, for each of many values


def check_kernels_can_run(context: Context) -> None:
    """Raises `Declined` if no kernel can run in this context."""
    if "kernel" in context.disabled:
        raise Declined("disabled", "the `kernel` pass is disabled")
    if context.portable:
        raise Declined("portable", "the output has to be portable, and a kernel is not")
    if context.platform == "cpu":
        check_loading()
    elif context.gpu is None:
        raise Declined("platform", f"there are no kernels for this {context.platform.upper()}")
    elif context.gpu.capability < OLDEST_CAPABILITY:
        raise Declined("platform", f"kernels need compute capability {OLDEST_CAPABILITY / 10}")
    else:
        check_llvm_loaded()


def check_may_be_a_kernel(loop: Eqn, context: Context) -> None:
    check_kernels_can_run(context)
    if context.partitioned:
        raise Declined("sharding", "the program is sharded, and a kernel would gather it")
    if not loop.outvars:
        raise Declined("effect", "the steps have nothing but side effects")
    is_wide = context.platform == "cpu" and max(map(size_of, loop.outvars)) >= _WIDE
    if loop.params.get("length", FEWEST_STEPS) < (_FEWEST_WIDE_STEPS if is_wide else FEWEST_STEPS):
        raise Declined("too_small", f"the loop has fewer than {FEWEST_STEPS} steps")


def cpu_kernels_can_run(context: Context) -> bool:
    try:
        check_kernels_can_run(context)
    except Declined:
        return False
    return context.platform == "cpu"
