"""The host's view of a table on the devices. It keeps the counts, and saves and restores the stores."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from ...runtime.errors import TroupeError
from ..items import Item, select
from ..packing import Packer
from ..saved import (
    LocalTable,
    Piece,
    held_items,
    read_arrays,
    read_items,
    saved_items,
    saved_shape,
    write_arrays,
    write_items,
)
from ..table_specs import TableSpec
from . import weights as tree
from .store import Contents, Store, StoreShape


class DeviceTable(LocalTable):
    """A table of which each device holds the items of its own environments, or else the whole of a dataset.

    `contents()` returns the stores on the host, with every array starting with [devices]. `check_room(bytes)` refuses
    a store that one device cannot hold.
    """

    contents: Callable[[], Contents]

    def __init__(
        self,
        spec: TableSpec,
        packer: Packer,
        shape: StoreShape,
        devices: int,
        seed: Sequence[int],
        check_room: Callable[[int], None],
        sides: Mapping[str, "DeviceTable"] | None = None,
    ) -> None:
        super().__init__(spec, packer, sides)
        self.tables = self.by_name
        self._devices, self._seed, self._check_room = devices, seed, check_room
        self._shares = 1 if spec.holds_dataset else devices  # how many devices hold distinct items
        self._reshape(shape)

    def hold(self, contents: Contents) -> None:
        """Keeps these contents on the host until a loop places them."""
        self.contents = lambda: contents
        self.note(contents.size, float(contents.max_priority[0]))

    def follow(self, fetch: Callable[[], Contents]) -> None:
        """Learns that the contents are now on the devices, and how to fetch them."""
        self.contents = fetch

    def note(self, sizes: np.ndarray, max_priority: float) -> None:
        self._size, self.max_priority = int(sizes[: self._shares].sum()), max_priority

    def size(self) -> int:
        return self._size

    def _reshape(self, shape: StoreShape) -> None:
        self.store = Store(shape, self.spec, self.packer.blank)
        empty = self.store.empty()
        self.bytes_on_a_device = sum(leaf.nbytes for leaf in jax.tree.leaves(empty))
        self._check_room(self.bytes_on_a_device)
        self.hold(self._on_each_device(empty))

    def _on_each_device(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (self._devices, *leaf.shape)), tree)

    def _save_own(self, folder: Path, index: int) -> dict[str, Any]:
        contents, shape = self.contents(), self.store.shape
        write_arrays(contents, folder, index)
        fresh, size = contents.fresh[0], contents.size[0]
        ready_made = held_items(self.store, select(contents, slice(self._shares)), fresh, size, self.packer)
        saved = write_items(ready_made, folder, index, self.packer, np.random.default_rng(list(self._seed)))
        if shape.ring and size <= fresh:  # The ready-made items have all been pushed out.
            shape = dataclasses.replace(shape, ready_made=0)
        return saved | {"device_shape": dataclasses.asdict(shape), "devices": self._devices}

    def _cuts_anew(self, state: dict[str, Any]) -> bool:
        return all((shape := saved_shape(ring)) and not shape.ready_made for ring in state.get("rings", [{}]))

    def _restore_own(self, state: dict[str, Any], folder: Path, index: int) -> None:
        """Takes a saved store of this shape as it was. The items of any other save become ready-made ones."""
        shape, saved = self.store.shape, saved_shape(state["rings"][index])
        if saved and state["rings"][index]["devices"] == self._devices and saved.inheriting() == shape.inheriting():
            self._reshape(saved)
            count = sum(len(weights) for _, weights in read_items(state, folder, index, self.packer))
            items, _ = self._deal(read_items(state, folder, index, self.packer), count, count // self._shares)
            self.hold(read_arrays(self.store, folder, index)._replace(ready_made=items))
        elif count := sum(len(weights) for _, weights in saved_items(state, folder, index, self)):
            self._reshape(shape.inheriting())
            # A queue's size stays a multiple of this. What does not divide evenly loses its oldest items.
            unit = math.gcd(shape.ring.width, shape.capacity) if shape.ring and self.pace.consumes else 1
            kept = min(count // (self._shares * unit) * unit, shape.capacity)
            items, weights = self._deal(saved_items(state, folder, index, self), count, kept)
            max_priority = list(state["counts"].values())[index]["max_priority"]
            self._hold_ready_made(items, weights[:, weights.shape[1] - kept :], max_priority)

    def _deal(self, pieces: Iterable[Piece], count: int, kept: int) -> tuple[Item | None, np.ndarray]:
        """Deals `kept` of the newest of `count` items, with their weights, to the end of each device's arrays."""
        room, shares = self.store.shape.ready_made, self._shares
        blank = (self.packer.blank, np.float32(0))
        dealt, start = jax.tree.map(lambda leaf: np.zeros((shares, room, *leaf.shape), leaf.dtype), blank), -count
        for packed, weights in pieces:
            places, start = start + np.arange(len(weights)), start + len(weights)  # counted from the end
            is_kept = places >= -kept * shares
            piece = select((self.packer.unpack(packed), weights), is_kept)
            for held, new in zip(jax.tree.leaves(dealt), jax.tree.leaves(piece), strict=True):
                held[places[is_kept] % shares, places[is_kept] // shares] = new
        items, weights = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (self._devices, *leaf.shape[1:])), dealt)
        return items if room else None, weights

    def _hold_ready_made(self, items: Any, weights: np.ndarray, max_priority: float) -> None:
        count, capacity = weights.shape[1], self.store.shape.capacity
        own = self.store.empty()._replace(size=np.int32(count), slot=np.int32(count % capacity))
        contents = self._on_each_device(own._replace(max_priority=np.float32(max_priority)))._replace(ready_made=items)
        if self.store.is_prioritized:
            trees = [tree.build(np.pad(each, (0, capacity - count))) for each in weights]
            contents = contents._replace(weights=jax.tree.map(lambda *levels: np.stack(levels), *trees))
        self.hold(contents)

    def _insert(self, items: Item, priority: float) -> None:
        """Takes only a whole dataset, before the run."""
        if not (self.spec.holds_dataset and items.size == self.store.shape.ready_made):
            _refuse_the_host()
        weights = np.ones((self._devices, items.size), np.float32)
        self._hold_ready_made(self._on_each_device(self.packer.typed(items)), weights, 1.0)

    def _close(self) -> None:
        self.contents, self._size = _refuse_the_host, 0

    def _sample(self, count: int) -> NoReturn:
        _refuse_the_host()

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> NoReturn:
        _refuse_the_host()


def _refuse_the_host() -> NoReturn:
    raise TroupeError(
        "this run's table is on the device, which alone inserts into it and samples from it. "
        "Add --replay reverb to train with a table that the host can reach."
    )
