"""The files of a table that was saved from memory or from a device. Every back end can read them.

Finished items are in a `.rows` and a `.frames` file. A device also saves its own arrays, with its ring of steps.
"""

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..runtime.archives import Archive, write_tree
from ..runtime.errors import TroupeError
from .device.steps import RingShape
from .device.store import Contents, Store, StoreShape
from .items import select
from .packing import Packed, Packer
from .tables import Table

Piece = tuple[Packed, Any]  # some items, oldest first, and their sampling weights

_BYTES_PER_PIECE = 4_000_000  # Saving and restoring need no more memory than this beside the table.
_BYTES_SAVED_QUICKLY = 64_000_000


class LocalTable(Table):
    """A table in memory or on a device. The main table and each side table save files of their own, by index."""

    def saves_quickly(self) -> bool:
        # A queue is always saved with the rest of a checkpoint, since its items belong to the episodes there.
        size = sum(table.size() * table.packer.stored_bytes for table in self.by_name.values())
        return self.pace.consumes or size < _BYTES_SAVED_QUICKLY

    def _save(self, folder: Path) -> dict[str, Any]:
        rings = [table._save_own(folder, index) for index, table in enumerate(self.by_name.values())]
        return {"back_end": "memory", "rings": rings}

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        if state["back_end"] != "memory":
            raise TroupeError("this replay is in a Reverb checkpoint, which `memory` cannot read. Use `reverb`.")
        for index, table in enumerate(self.by_name.values()):
            table._restore_own(state, folder, index)

    @abc.abstractmethod
    def _save_own(self, folder: Path, index: int) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _restore_own(self, state: dict[str, Any], folder: Path, index: int) -> None: ...


def record_type(packer: Packer) -> np.dtype:
    """Returns the type of one item in a `.rows` file: its row, the places of its frames, and its weight."""
    return np.dtype([("row", "u1", (packer.row_bytes,)), ("frames", "<u4", (packer.frame_count,)), ("weight", "<f8")])


def items_per_piece(packer: Packer) -> int:
    return max(_BYTES_PER_PIECE // packer.stored_bytes, 1)


def write_items(
    pieces: Iterable[Piece], folder: Path, index: int, packer: Packer, random: np.random.Generator, oldest: int = 0
) -> dict[str, Any]:
    """Writes items, with each distinct frame once. Returns what else a `MemoryTable` needs to continue from them."""
    places: dict[bytes, int] = {}
    with (folder / f"items-{index}.rows").open("wb") as file:
        for (rows, frames), weights in pieces:
            records = np.empty(len(rows), record_type(packer))
            records["row"], records["weight"] = rows, weights
            records["frames"] = np.reshape([places.setdefault(each, len(places)) for each in frames.flat], frames.shape)
            file.write(records.tobytes())
    with (folder / f"items-{index}.frames").open("wb") as file:
        file.writelines(places)
    sizes = np.fromiter(map(len, places), np.uint32, len(places))
    return {"random": random.bit_generator.state, "oldest": oldest, "frame_sizes": sizes}


def read_items(state: dict[str, Any], folder: Path, index: int, packer: Packer) -> Iterator[Piece]:
    """Yields the items that `write_items` wrote."""
    sizes = state["rings"][index]["frame_sizes"]
    with (folder / f"items-{index}.frames").open("rb") as file:
        frames = np.fromiter(map(file.read, sizes), object, len(sizes))
    with (folder / f"items-{index}.rows").open("rb") as file:
        while len(records := np.fromfile(file, record_type(packer), items_per_piece(packer))):
            yield Packed(records["row"], frames[records["frames"]]), records["weight"]


def saved_items(state: dict[str, Any], folder: Path, index: int, table: Table) -> Iterator[Piece]:
    """Yields all items of one saved table: the finished ones, and then those that a device's steps make."""
    yield from read_items(state, folder, index, table.packer)
    if (shape := saved_shape(state["rings"][index])) and shape.ring:
        store = Store(dataclasses.replace(shape, ready_made=0), table.spec, table.packer.blank)
        contents = read_arrays(store, folder, index)
        yield from held_items(store, contents, 0, int(np.minimum(contents.size, contents.fresh).max()), table.packer)


def held_items(store: Store, contents: Contents, youngest: int, stop: int, packer: Packer) -> Iterator[Piece]:
    """Yields the items of these ages, from each device in turn. The arrays of `contents` start with [devices]."""
    shares = [select(contents, device) for device in range(len(contents.size))]
    step = max(_BYTES_PER_PIECE // packer.item_bytes, 1)
    for oldest in range(stop - 1, youngest - 1, -step):
        ages, parts = np.arange(oldest, max(oldest - step, youngest - 1), -1), []
        for share in shares:
            weights = share.weights[0].ravel()[store.slots_of(share, ages)] if share.weights else np.ones(len(ages))
            parts.append((store.items_at(share, ages), weights, ages < share.size))
        items, weights, is_held = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *parts)
        yield packer.pack(select(items, is_held)), weights[is_held]


def saved_shape(ring: dict[str, Any]) -> StoreShape | None:
    """Returns the shape of the store that saved this table, or None if no device did."""
    shape = ring.get("device_shape")
    return shape and StoreShape(**shape | {"ring": shape["ring"] and RingShape(**shape["ring"])})


def write_arrays(contents: Contents, folder: Path, index: int) -> None:
    """Writes a store's arrays, without its ready-made items and without rows that were never used."""

    def trimmed(array: np.ndarray) -> np.ndarray:
        if array.ndim < 2 or not array.size:
            return array
        is_used = np.ascontiguousarray(array).reshape(*array.shape[:2], -1).view(np.uint8).any(axis=(0, 2))
        return array[:, : np.flatnonzero(is_used).max(initial=-1) + 1]

    write_tree(folder, f"device-{index}", list(map(trimmed, jax.tree.leaves(contents._replace(ready_made=None)))))


def read_arrays(store: Store, folder: Path, index: int) -> Contents:
    def padded(array: np.ndarray, like: np.ndarray) -> np.ndarray:
        if array.shape[1:] == like.shape:
            return array
        whole = np.zeros((len(array), *like.shape), like.dtype)  # Unlike `np.pad`, this touches no unused page.
        whole[:, : array.shape[1]] = array
        return whole

    name = f"device-{index}"
    empty, structure = jax.tree.flatten(store.empty()._replace(ready_made=None))
    return jax.tree.unflatten(structure, map(padded, Archive(folder, name).read(name), empty))
