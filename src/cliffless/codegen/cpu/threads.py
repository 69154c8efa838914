"""Sharing units of work with XLA's thread pool, in LLVM IR.

The caller claims chunks like any helper, and waits only for chunks that were claimed. So it
finishes even if the pool is busy and no helper ever starts. A helper may therefore start after
the call has returned, which is why the job is on the heap and counts its references, and why the
helper's code is in the `runtime`, which outlives the kernel.
"""

from llvmlite import ir as llvm

from cliffless.codegen.cpu import abi
from cliffless.codegen.llvm.vectors import I32, I64, POINTER, VOID, Code, Vector

SHARE = "cliffless_share"

# The job's fields.
_FUNCTION, _BUFFERS, _UNITS, _CHUNK, _CLAIMED, _FINISHED, _REFERENCES = range(0, 56, 8)
_JOB_BYTES = 56


def _succeeded(code: Code, frame: llvm.Value, error: llvm.Value) -> Vector:
    success = code.is_null(error)
    with code.when(~success):
        abi.call_api(code, frame, abi.API_ERROR_DESTROY, error, result=VOID)
    return success


def _emit_drain(module: llvm.Module) -> llvm.Function:
    """drain(job): run chunks until none is left."""
    code = Code.internal(module, "drain", POINTER)
    builder, (job,) = code.builder, code.args
    units, chunk = (code.index(abi.field(code, job, name, I64)) for name in (_UNITS, _CHUNK))
    claim = builder.append_basic_block("claim")
    builder.branch(claim)
    builder.position_at_end(claim)
    first = code.fetch_and_add(code.offset(job, _CLAIMED), chunk)
    with code.when(first < units):
        end = (first + chunk).at_most(units)
        run, buffers = abi.field(code, job, _FUNCTION), abi.field(code, job, _BUFFERS)
        abi.call_pointer(code, run, VOID, buffers, first.value, end.value)
        code.fetch_and_add(code.offset(job, _FINISHED), end - first)
        builder.branch(claim)
    builder.ret_void()
    return code.function


def _release(code: Code, job: llvm.Value) -> None:
    with code.when(code.fetch_and_add(code.offset(job, _REFERENCES), -1).eq(1)):
        code.call("free", VOID, job)


def _emit_helper(module: llvm.Module, drain: llvm.Function) -> llvm.Function:
    code = Code.internal(module, "help", POINTER)
    code.builder.call(drain, code.args)
    _release(code, code.args[0])
    code.builder.ret_void()
    return code.function


def _thread_count(code: Code, frame: llvm.Value) -> Vector:
    count = code.stack(8)
    code.builder.store(I64(1), count)  # stays 1 if there is no pool
    context = abi.field(code, frame, abi.FRAME_CONTEXT)
    _succeeded(code, frame, abi.call_api(code, frame, abi.API_THREAD_COUNT, context, count))
    return code.index(abi.field(code, count, 0, I64)).at_least(1)


def _wait(code: Code, job: llvm.Value, units: Vector) -> None:
    builder = code.builder
    poll = builder.append_basic_block("poll")
    builder.branch(poll)
    builder.position_at_end(poll)
    finished = builder.load_atomic(code.offset(job, _FINISHED), "acquire", 8, typ=I64)
    with code.when(code.index(finished) < units):
        code.call("sched_yield", I32)
        builder.branch(poll)


def _run_alone(
    code: Code, run: llvm.Value, buffers: llvm.Value, units: Vector, chunk: Vector
) -> None:
    def run_chunk(first: Vector) -> None:
        end = (first + chunk).at_most(units)
        abi.call_pointer(code, run, VOID, buffers, first.value, end.value)

    code.loop(0, units, run_chunk, step=chunk)


def emit_share(module: llvm.Module) -> None:
    """share(frame, chunk function, buffers, units, smallest chunk, largest chunk)."""
    drain = _emit_drain(module)
    helper = _emit_helper(module, drain)
    code = Code(llvm.Function(module, llvm.FunctionType(VOID, [POINTER] * 3 + [I64] * 3), SHARE))
    builder, (frame, run, buffers) = code.builder, code.args[:3]
    units, smallest, largest = map(code.index, code.args[3:])

    def divide_up(total: Vector, parts: Vector) -> Vector:
        return (total + parts - 1) // parts

    threads = _thread_count(code, frame).at_most(units // smallest)
    # Equal chunks, and the same number for each thread.
    chunk = divide_up(units, threads * divide_up(units, threads * largest))
    job = code.call("malloc", POINTER, I64(_JOB_BYTES))
    with code.when(code.is_null(job), likely=False):
        _run_alone(code, run, buffers, units, chunk)
        builder.ret_void()
    fields = (run, buffers, units.value, chunk.value, I64(0), I64(0), threads.value)
    for index, value in enumerate(fields):
        builder.store(value, code.offset(job, index, 8))

    def ask_for_help(_: Vector) -> None:
        context = abi.field(code, frame, abi.FRAME_CONTEXT)
        error = abi.call_api(code, frame, abi.API_SCHEDULE, context, helper, job)
        with code.when(~_succeeded(code, frame, error)):
            code.fetch_and_add(code.offset(job, _REFERENCES), -1)

    with code.when(threads > 1):
        code.loop(1, threads, ask_for_help)
    builder.call(drain, [job])
    _wait(code, job, units)
    _release(code, job)
    builder.ret_void()


def share(
    code: Code,
    frame: llvm.Value,
    run: llvm.Value,
    buffers: llvm.Value,
    units: Vector | int,
    smallest: int,
    largest: int,
) -> None:
    """Call `run(buffers, first, end)` on all units, with the pool if there are enough."""
    if isinstance(units, int) and units < 2 * smallest:
        _run_alone(code, run, buffers, code.index(units), code.index(largest))
    else:
        count = I64(units) if isinstance(units, int) else units.value
        code.call(SHARE, VOID, frame, run, buffers, count, I64(smallest), I64(largest))
