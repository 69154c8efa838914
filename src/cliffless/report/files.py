"""Replacing a file."""

import os
import shutil
import sys
import uuid
from pathlib import Path


def write(file: str, data: bytes) -> None:
    """Replaces the file whole or not at all, and keeps its links and permissions."""
    if file == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return
    if os.path.exists(file) and not os.path.isfile(file):  # a device or a pipe cannot be replaced
        Path(file).write_bytes(data)
        return
    target = Path(os.path.realpath(file))
    temporary = target.with_name(f".cliffless-{uuid.uuid4().hex}")
    try:
        with open(temporary, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
