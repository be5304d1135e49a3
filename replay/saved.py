"""Read the items of a table that was saved from memory or from a device, whichever back end is to hold them.

Finished items are in a `.rows` and a `.frames` file. A device also saves its own arrays, with its ring of steps.
"""

import dataclasses
from collections.abc import Iterator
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
from .tables import BYTES_PER_PIECE, Table

Pieces = Iterator[tuple[Packed, np.ndarray]]  # items with their sampling weights, oldest first


def record_type(packer: Packer) -> np.dtype:
    """One item in a `.rows` file: its row, its frames' places in the `.frames` file, and its weight."""
    return np.dtype([("row", "u1", (packer.row_bytes,)), ("frames", "<u4", (packer.frame_count,)), ("weight", "<f8")])


def items_per_piece(packer: Packer) -> int:
    return max(BYTES_PER_PIECE // packer.stored_bytes, 1)


def saved_rings(state: dict[str, Any]) -> list[dict[str, Any]]:
    """What the main table and each side table saved beside its items."""
    if state["back_end"] != "memory":
        raise TroupeError("this replay is in a Reverb checkpoint, which `memory` cannot read. Use `reverb`.")
    return state["rings"]


def saved_items(state: dict[str, Any], folder: Path, index: int, table: Table) -> Pieces:
    """Of the main table, or of a side table by its place."""
    yield from finished_items(state, folder, index, table.packer)
    if (shape := saved_shape(state["rings"][index])) and shape.ring:
        store = Store(dataclasses.replace(shape, ready_made=0), table.spec, table.packer.blank)
        contents = read_arrays(store, folder, index)
        yield from held_items(store, contents, 0, int(np.minimum(contents.size, contents.fresh).max()), table.packer)


def finished_items(state: dict[str, Any], folder: Path, index: int, packer: Packer) -> Pieces:
    sizes = state["rings"][index]["frame_sizes"]
    with (folder / f"items-{index}.frames").open("rb") as file:
        frames = np.fromiter(map(file.read, sizes), object, len(sizes))
    with (folder / f"items-{index}.rows").open("rb") as file:
        while len(records := np.fromfile(file, record_type(packer), items_per_piece(packer))):
            yield Packed(records["row"], frames[records["frames"]]), records["weight"]


def held_items(store: Store, contents: Contents, youngest: int, stop: int, packer: Packer) -> Pieces:
    """Those of these ages, with the devices in turn. `contents` is on the host, and starts with [devices]."""
    shares = [select(contents, device) for device in range(len(contents.size))]
    step = max(BYTES_PER_PIECE // sum(leaf.nbytes for leaf in jax.tree.leaves(packer.blank)), 1)
    for oldest in range(stop - 1, youngest - 1, -step):
        ages, parts = np.arange(oldest, max(oldest - step, youngest - 1), -1), []
        for share in shares:
            weights = share.weights[0].ravel()[store.slots_of(share, ages)] if share.weights else np.ones(len(ages))
            parts.append((store.items_at(share, ages), weights, ages < share.size))
        items, weights, is_held = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *parts)
        yield packer.pack(select(items, is_held)), weights[is_held]


def saved_shape(ring: dict[str, Any]) -> StoreShape | None:
    """None unless a device saved it."""
    shape = ring.get("device_shape")
    return shape and StoreShape(**shape | {"ring": shape["ring"] and RingShape(**shape["ring"])})


def write_arrays(contents: Contents, folder: Path, index: int) -> None:
    """All but the ready-made items. Rows that were never written are left out."""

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
        whole = np.zeros((len(array), *like.shape), like.dtype)
        whole[:, : array.shape[1]] = array
        return whole

    name = f"device-{index}"
    empty, structure = jax.tree.flatten(store.empty()._replace(ready_made=None))
    return jax.tree.unflatten(structure, map(padded, Archive(folder, name).read(name), empty))
