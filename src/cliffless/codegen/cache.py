"""Entries on disk, beside JAX's own persistent cache and under its switch."""

import contextlib
import hashlib
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import jax

_MOST_BYTES = 2**27
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Cache:
    """A folder that processes may share. Whatever goes wrong with it is only a miss."""

    folder: Path
    most_bytes: int

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self.folder / key).read_bytes()
        except OSError:
            return None
        content = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _digest(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)
        return content

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            draft = self.folder / f"draft-{uuid.uuid4().hex}"
            draft.write_bytes(_digest(key, content) + content)
            draft.replace(self.folder / key)
        with contextlib.suppress(OSError):
            self._drop_the_oldest()

    def _drop_the_oldest(self) -> None:
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(OSError):  # another process may be doing the same
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        room = self.most_bytes
        for _, size, path in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                Path(path).unlink(missing_ok=True)


def _digest(key: str, content: bytes) -> bytes:
    """With the key in it, an entry that was renamed does not pass for another."""
    return hashlib.sha256(key.encode() + content).digest()


def current_cache() -> Cache | None:
    """None if JAX's cache is off, or is not a local folder."""
    settings = jax.config.values
    folder, limit = (
        settings["jax_compilation_cache_dir"],
        settings["jax_compilation_cache_max_size"],
    )
    if not (folder and limit and settings["jax_enable_compilation_cache"]) or "://" in folder:
        return None
    return Cache(Path(folder, "cliffless"), _MOST_BYTES if limit < 0 else min(limit, _MOST_BYTES))
