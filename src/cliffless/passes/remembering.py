"""What the passes made of a program, kept in the persistent cache with its kernels' code."""

import contextlib
import functools
import hashlib
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import jaxlib.version

from cliffless.codegen.cache import Cache, current_cache
from cliffless.codegen.cpu.host import host
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.storing import Original, Unstorable
from cliffless.jaxpr.context import Context
from cliffless.passes.kernel.availability import cpu_kernels_can_run
from cliffless.perf.machine import machine_for

_LEAST_SECONDS = 0.01  # of passes that changed nothing, to be worth a file


class Entry:
    """One program's place in the cache."""

    def __init__(self, cache: Cache, jaxpr: Jaxpr, settings: object) -> None:
        self._cache, self._jaxpr, self._original = cache, jaxpr, Original(jaxpr)
        identity = f"{_versions()} {settings} {self._original.digest}"
        self._key = f"program-{hashlib.sha256(identity.encode()).hexdigest()}"
        self._started = time.perf_counter()

    def recall(self) -> Jaxpr | None:
        if (stored := self._cache.get(self._key)) is not None:
            with contextlib.suppress(Exception):  # as when it names a module that is not loaded
                return self._original.loads(stored)
        return None

    def remember(self, rewritten: Jaxpr) -> None:
        if rewritten is not self._jaxpr or time.perf_counter() - self._started > _LEAST_SECONDS:
            with contextlib.suppress(Unstorable):
                self._cache.put(self._key, self._original.dumps(rewritten))


def entry_for(jaxpr: Jaxpr, context: Context, passes: list[str]) -> Entry | None:
    """None without a cache. A GPU's kernels are checked on the device, so they are not kept."""
    if (cache := current_cache()) is None or not cpu_kernels_can_run(context):
        return None
    options = [item for item in sorted(jax.config.values.items()) if "_cache" not in item[0]]
    target = replace(context, disabled=frozenset()), host(), machine_for("cpu")
    try:
        return Entry(cache, jaxpr, (options, target, passes, sorted(context.disabled)))
    except Unstorable:
        return None


@functools.cache
def _versions() -> str:
    """Our own is a digest of the source, so that it also holds in a clone that is being edited."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return " ".join([digest.hexdigest(), jax.__version__, jaxlib.version.__version__, sys.version])
