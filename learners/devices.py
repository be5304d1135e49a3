"""The learner's devices, and the placement of arrays and functions on them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..runtime.errors import TroupeError
from .peers import ALONE, Peers

AXIS = "devices"


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def on_one_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function take and return arrays that start with an axis for one device."""

    def call(*arguments: Any) -> Any:
        outputs = function(*jax.tree.map(lambda leaf: jax.lax.squeeze(leaf, [0]), arguments))
        return jax.tree.map(lambda leaf: jax.lax.expand_dims(leaf, [0]), outputs)

    return call


class Devices:
    """The `count` devices of this process, of `total` in all learners. Arrays on them start with [count]."""

    def __init__(self, count: int, peers: Peers = ALONE, own_cpu: Any = None) -> None:
        available = [own_cpu] if own_cpu else jax.local_devices()
        if count > len(available):
            advice = ""
            if available[0].platform == "cpu":
                advice = " JAX had already started: call train first, or set JAX_NUM_CPU_DEVICES and PJRT_NPROC=8."
            raise TroupeError(f"{count} devices were asked for, but JAX has {len(available)}.{advice}")
        self.count, self._devices = count, available[:count]
        self.first, self.are_accelerators = available[0], is_accelerator(available[0])
        self.peers, self.total = peers, count * peers.count
        self.axis_name = AXIS if self.total > 1 else None
        self._sharding = NamedSharding(Mesh(np.array(self._devices), (AXIS,)), PartitionSpec(AXIS))

    def describe(self) -> str:
        kind = self.first.device_kind if self.are_accelerators else "CPU"
        own = f"{self.count} × {kind}" if self.count > 1 else kind
        return own + (f" in each of {self.peers.count} processes" if self.peers.count > 1 else "")

    def pmap(self, function: Callable[..., Any], donate_first: bool = False) -> Any:
        """Maps a function over the leading axis of its arguments, with one slice on each device.

        `jax.pmap` keeps every function and its compiled code until the process ends, which exhausts Linux's memory maps
        after about 200 runs. So one process uses the `shard_map` that `jax.pmap` is made of. Learners that span
        processes last for one run, and need `jax.pmap` to join each process's own arrays.
        """
        donated, sharding = (0,) if donate_first else (), self._sharding
        if self.peers.count > 1:
            devices = [each for peer in range(self.peers.count) for each in jax.local_devices(peer)[: self.count]]
            return jax.pmap(function, AXIS, devices=devices, donate_argnums=donated)

        mapped = jax.shard_map(
            on_one_device(function),
            mesh=sharding.mesh,
            in_specs=sharding.spec,
            out_specs=sharding.spec,
            check_vma=False,
        )
        return jax.jit(mapped, in_shardings=sharding, out_shardings=sharding, donate_argnums=donated)

    def replicate(self, tree: Any) -> Any:
        return self.place(jax.tree.map(lambda leaf: np.stack([leaf] * self.count), tree))

    def place(self, tree: Any) -> Any:
        """Puts each slice of arrays that start with [devices] on its device."""
        return jax.device_put(tree, self._sharding)

    def shapes_of(self, tree: Any, *axes: int) -> Any:
        """Returns the shapes that `replicate` would give, with these further leading axes."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((self.count, *axes, *leaf.shape), leaf.dtype, sharding=self._sharding),
            tree,
        )

    def free_bytes(self) -> int | None:
        """Returns the free memory of the fullest device, or None where devices share the host's memory."""
        stats = [device.memory_stats() for device in self._devices if device.platform != "cpu"]
        return min((each["bytes_limit"] - each["bytes_in_use"] for each in stats if each), default=None)

    def first_replica(self, tree: Any) -> Any:
        """Copies the first device's arrays to the host, where they outlive a donation of the originals."""
        return jax.tree.map(lambda leaf: np.array(leaf if self.count == 1 else leaf.addressable_data(0))[0, ...], tree)

    def split(self, tree: Any) -> Any:
        """Shares out the second axis: arrays [N, B, ...] become [devices, N, B / devices, ...]."""

        def split(leaf: Any) -> Any:
            return leaf.reshape(len(leaf), self.count, leaf.shape[1] // self.count, *leaf.shape[2:]).swapaxes(0, 1)

        return jax.tree.map(split, tree)
