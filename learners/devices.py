"""All device placement."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..runtime.cache import cache_folder
from ..runtime.errors import TroupeError

AXIS = "devices"
_COMPILATION_CACHE_BYTES = 1_000_000_000


def configure_jax(devices: int = 1, cpu_only: bool = False, cores_taken: int = 0) -> None:
    """Call before JAX first computes. Afterwards its devices and threads are fixed."""
    if cpu_only:
        jax.config.update("jax_platforms", "cpu")
    if devices > 1:
        # With fewer threads than it wants, the CPU's all-reduce hangs.
        os.environ.setdefault("PJRT_NPROC", str(max(4 * devices, os.cpu_count() or 1)))
        with contextlib.suppress(RuntimeError):  # JAX has started; `Devices` says so if that matters
            jax.config.update("jax_num_cpu_devices", max(devices, jax.config.values["jax_num_cpu_devices"]))
    elif cores_taken:  # by actors on this machine
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ.setdefault("PJRT_NPROC", str(max(cores - cores_taken, 1)))
    # Computing on the calling thread spares each action a hand-over, and lets acting overlap with learning.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):
            (cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
            jax.config.update("jax_compilation_cache_max_size", _COMPILATION_CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def use_one_thread() -> None:
    """For the rest of the process, unless JAX has started or the number of threads has been chosen."""
    os.environ.setdefault("PJRT_NPROC", "1")


class Devices:
    """The learner's devices. Arrays on them have a leading axis with one entry per device."""

    def __init__(self, count: int) -> None:
        available = jax.local_devices()
        if count > len(available):
            advice = ""
            if available[0].platform == "cpu":
                advice = " JAX had already started: call train first, or set JAX_NUM_CPU_DEVICES and PJRT_NPROC=8."
            raise TroupeError(f"{count} devices were asked for, but JAX has {len(available)}.{advice}")
        self.count, self._devices = count, available[:count]
        self.axis_name = AXIS if count > 1 else None
        self._sharding = NamedSharding(Mesh(np.array(self._devices), (AXIS,)), PartitionSpec(AXIS))

    def pmap(self, function: Callable[..., Any], donate_first: bool = False) -> Any:
        return jax.pmap(function, AXIS, devices=self._devices, donate_argnums=(0,) if donate_first else ())

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(jax.tree.map(lambda leaf: np.stack([leaf] * self.count), tree), self._sharding)

    def first_replica(self, tree: Any) -> Any:
        """A copy on the host, which outlives the donation of the original."""
        return jax.tree.map(lambda leaf: np.array(leaf if self.count == 1 else leaf.addressable_data(0))[0, ...], tree)

    def split(self, tree: Any, batches: int) -> Any:
        """[batches * B, ...] as [devices, batches, B / devices, ...]."""

        def split(leaf: np.ndarray) -> np.ndarray:
            share = len(leaf) // (batches * self.count)
            return leaf.reshape(batches, self.count, share, *leaf.shape[1:]).swapaxes(0, 1)

        return jax.tree.map(split, tree)

    def join(self, array: jax.Array) -> np.ndarray:
        """The inverse of `split`."""
        return np.asarray(array).swapaxes(0, 1).reshape(-1)
