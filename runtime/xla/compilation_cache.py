"""Compiled programs that are kept from one process to the next."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..cache import cache_folder, trim

_CACHE_BYTES = 1_000_000_000


@contextlib.contextmanager
def caching_compilations() -> Iterator[None]:
    """Keep compiled programs in Troupe's cache for this long, unless the caller has a cache of their own."""
    before = _set(_cache_settings())
    try:
        yield
    finally:
        _set(before)


def start_caching() -> None:
    """For the rest of a process of Troupe's own."""
    _set(_cache_settings())


def _cache_settings() -> dict[str, Any]:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return {}
    try:
        folder = _trimmed(cache_folder() / "compiled")
    except OSError:  # as on a node with a read-only home; it only costs time
        return {}
    return {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.1}


@functools.cache
def _trimmed(folder: Path) -> Path:
    """Once in a process. JAX's own limit opens a file for every entry at every write, which comes to take seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    trim(folder, _CACHE_BYTES)
    return folder


def _set(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Change the cache's settings, and return what they were."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    if settings:
        compilation_cache.reset_cache()
    return before
