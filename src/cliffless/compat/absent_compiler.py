"""A child process: compile a StableHLO module for an absent device, and write the result as JSON.

python -m cliffless.compat.absent_compiler TARGET DEVICES MODULE RESULT
"""

import json
import sys
import time
from pathlib import Path

from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from cliffless.compat.lowered import peak_bytes
from cliffless.compat.targets import compiler_options, devices_of

_LONGEST_MESSAGE = 1500  # the compiler's first lines name the cause, and a dump may follow


def main(target: str, count: str, module: str, result: str) -> None:
    devices = devices_of(target, int(count))
    options = compiler.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=[[device.id for device in devices]],
        env_options_overrides=compiler_options(target) or None,
    )
    parsed = ir.Module.parse(Path(module).read_bytes(), mlir.make_ir_context())
    started = time.perf_counter()
    executable = devices[0].client.compile(parsed, xla_client.DeviceList(tuple(devices)), options)
    memory = executable.get_compiled_memory_stats()
    figures = {
        "seconds": time.perf_counter() - started,
        "hlo": executable.hlo_modules()[0].to_string(),
        "temporary_bytes": memory.temp_size_in_bytes,
        "peak_bytes": peak_bytes(memory),
    }
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]}")
