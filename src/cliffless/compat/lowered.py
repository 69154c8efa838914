"""What is read from a lowered or compiled module without importing anything private."""

import io
from typing import Any

import jax


def bytecode_of(module: Any) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def partitions_of(module: Any) -> int:
    attributes = module.operation.attributes
    return attributes["mhlo.num_partitions"].value if "mhlo.num_partitions" in attributes else 1


def lowered_platform(lowered: Any) -> str:
    """JAX's name for the platform of a `jax.stages.Lowered`, such as "cuda"."""
    return lowered._lowering._platforms[0]


def peak_bytes(memory: Any) -> int:
    """From a compiler's memory statistics. A donated argument is also a result."""
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def serialised_hlo(executable: Any) -> bytes | None:
    """Of a program for one CPU device. It spares printing the module and parsing it again."""
    devices = local_devices(executable)
    if len(devices) != 1 or devices[0].platform != "cpu" or jax.process_count() > 1:
        return None
    return executable.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()


def local_devices(executable: Any) -> list[Any]:
    """This process's own. There are none if it was compiled for a device that is absent."""
    try:
        return executable.runtime_executable().local_devices()
    except AttributeError:
        return []
