"""The table of a compiled run. It holds the devices' rings, and saves them in the format of `memory` replay."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from ...runtime.errors import TroupeError
from ..items import Item, select
from ..memory import MemoryTable, saved_items
from ..packing import Packer
from ..table_specs import TableSpec
from ..tables import BYTES_PER_PIECE, BYTES_SAVED_QUICKLY, Table
from .ring import Contents, Cursor, Ring


class DeviceTable(Table):
    """With N devices, the item whose key is k is number k // N on device k % N.

    `place` puts arrays that start with [devices] on the devices.
    """

    def __init__(
        self,
        spec: TableSpec,
        packer: Packer,
        ring: Ring,
        devices: int,
        place: Callable[[Any], Any],
        seed: Sequence[int],
    ) -> None:
        super().__init__(spec, packer)
        self._ring, self._devices, self._place, self._seed = ring, devices, place, seed
        self._contents: Contents | None = None
        self._oldest = self._next = 0  # numbers on each device

    @property
    def contents(self) -> Contents:
        """Made on first use, so a table that is restored first never holds two."""
        if self._contents is None:
            empty = self._ring.empty(self.packer.blank)
            self._contents = self._place(
                jax.tree.map(lambda leaf: np.broadcast_to(leaf, (self._devices, *leaf.shape)), empty)
            )
        return self._contents

    @property
    def cursor(self) -> Cursor:
        return Cursor(np.int32(self._next % self._ring.capacity), np.int32(self._next - self._oldest))

    def advance(self, contents: Contents, inserted: int, sampled: int, env_steps: int, max_priority: float) -> None:
        """Hold what a compiled call has made of `contents`, and count what it did on all devices."""
        self._contents, self.max_priority = contents, max_priority
        self.inserted += inserted
        self.sampled += sampled
        self.env_steps += env_steps
        self._next += inserted // self._devices
        consumed = sampled // self._devices if self.pace.consumes else 0
        self._oldest = max(self._oldest + consumed, self._next - self._ring.capacity)

    def size(self) -> int:
        return (self._next - self._oldest) * self._devices

    def saves_quickly(self) -> bool:
        return self.size() * self.packer.stored_bytes < BYTES_SAVED_QUICKLY

    def _save(self, folder: Path) -> dict[str, Any]:
        copy = MemoryTable(self.spec, self.packer, self._seed)
        copy.start_at(self._oldest * self._devices)
        if self.size():
            items, levels, _ = jax.device_get(self.contents)
            keys = np.arange(self._oldest * self._devices, self._next * self._devices)
            item_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.packer.blank))
            for piece in np.array_split(keys, min(len(keys) * item_bytes // BYTES_PER_PIECE + 1, len(keys))):
                place = self._place_of(piece)
                weights = levels[0].reshape(self._devices, -1)[place] if levels else 1.0
                copy.append(self.packer.pack(select(items, place)), weights)
        return copy._save(folder)

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        if state["back_end"] != "memory":
            raise TroupeError("this replay is in a Reverb checkpoint, which a compiled run cannot read. Use `reverb`.")
        ring, devices, self._contents = self._ring, self._devices, None
        count = sum(len(weights) for _, weights in saved_items(state, folder, 0, self.packer))
        # What another loop or number of devices saved may not divide evenly. Its oldest items then go.
        kept = min(count // (devices * ring.granule) * ring.granule, ring.capacity)
        self._oldest = 0 if self.pace.consumes else state["rings"][0]["oldest"] // devices
        self._next = self._oldest + kept
        items = jax.tree.map(
            lambda leaf: np.zeros((devices, ring.capacity, *leaf.shape), leaf.dtype), self.packer.blank
        )
        weights, key = np.zeros((devices, ring.capacity), np.float32), self._next * devices - count
        for packed, saved_weights in saved_items(state, folder, 0, self.packer):
            keys = key + np.arange(len(saved_weights))
            is_kept, key = keys >= self._oldest * devices, key + len(keys)
            place, piece = self._place_of(keys[is_kept]), (self.packer.unpack(packed), saved_weights)
            for held, new in zip(jax.tree.leaves((items, weights)), jax.tree.leaves(piece), strict=True):
                held[place] = new[is_kept]
        max_priority = next(iter(state["counts"].values()))["max_priority"]
        shares = [ring.holding(items, own, max_priority)[1:] for own in weights]
        self._contents = self._place(Contents(items, *jax.tree.map(lambda *leaves: np.stack(leaves), *shares)))

    def _place_of(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return keys % self._devices, keys // self._devices % self._ring.capacity

    def _close(self) -> None:
        self._contents, self._oldest = None, self._next

    def _insert(self, items: Item, priority: float) -> NoReturn:
        _refuse_the_host()

    def _sample(self, count: int) -> NoReturn:
        _refuse_the_host()

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> NoReturn:
        _refuse_the_host()


def _refuse_the_host() -> NoReturn:
    raise TroupeError(
        "this run is compiled, so only the device inserts into its table and samples from it. "
        "Add --replay reverb to train with a table that the host can reach."
    )
