"""Keeps compiled programs in Troupe's cache folder, so that later processes need not compile them again."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..files import cache_folder

_CACHE_BYTES = 1_000_000_000
_SECONDS_BETWEEN_TRIMS = 3600


@contextlib.contextmanager
def caching_compilations() -> Iterator[None]:
    """Uses Troupe's cache inside the block, and then restores the caller's settings."""
    before = start_caching()
    try:
        yield
    finally:
        _configure(before)


def start_caching() -> dict[str, Any]:
    """Turns Troupe's cache on, unless the caller has set one, and returns the settings that it has replaced."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return {}
    try:
        trim(folder := cache_folder() / "compiled", _CACHE_BYTES)
    except OSError:  # a node's home may be read-only, and doing without the cache only costs time
        return {}
    return _configure({"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.02})


def trim(folder: Path, most_bytes: int) -> None:
    """Deletes the least recently used files until the rest fit, unless some process has done so in the last hour.

    JAX's own limit opens every entry at every write, which takes seconds when the cache is large.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if (stamp := folder / ".trimmed").exists() and 0 <= time.time() - stamp.stat().st_mtime < _SECONDS_BETWEEN_TRIMS:
        return
    stamp.touch()
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            status = entry.stat()
            files.append((max(status.st_atime, status.st_mtime), status.st_size, entry.name))
    for _, size, name in sorted(files, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            (folder / name).unlink(missing_ok=True)


def _configure(settings: Mapping[str, Any]) -> dict[str, Any]:
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
        compilation_cache.reset_cache()
    return before
