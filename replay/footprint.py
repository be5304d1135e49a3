"""Refuses what could not fit in memory, such as a table once it is full.

Throughout, `free` is the bytes that a device has free, or None for one that shares the machine's memory.
"""

from collections.abc import Iterable
from pathlib import Path

import psutil

from ..runtime.errors import TroupeError, readable_size
from .packing import Packer
from .table_specs import Prioritized, Queue, TableSpec, Uniform

_REVERB_BYTES_PER_ITEM = 1000
_SUM_TREE_BYTES_PER_ITEM = 32
_ROOM_TO_SAVE = 1.25
_ROOM_TO_SAVE_FROM_DEVICES = 2.25  # A checkpoint is written from a copy.
_ROOM_TO_LEARN = 1.1
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLargeError(TroupeError):
    """Something would not fit in memory."""


def check_room(what: str, needed: float, free: int | None, cure: str) -> None:
    """`what` starts the error, as in "replay needs"."""
    if needed > (room := _memory() if free is None else free):
        holder = "this machine has" if free is None else "a device has free"
        raise TooLargeError(f"{what} {readable_size(needed)}, but {holder} {readable_size(room)}. {cure}")


def check_fits(tables: Iterable[TableSpec], packer: Packer, on_reverb: bool) -> None:
    items, needed = 0, 0.0
    for table in tables:
        if isinstance(table.sampling, Uniform):
            item = packer.row_bytes + 8 * packer.frame_count + table.items.period * packer.frame_bytes_per_step
            item += _REVERB_BYTES_PER_ITEM * on_reverb
            item += _SUM_TREE_BYTES_PER_ITEM * isinstance(table.sampling, Prioritized)
            items += table.sampling.capacity
            needed += _ROOM_TO_SAVE * item * table.sampling.capacity
    if items:
        cure = f"Lower replay_size to under {how_many_fit(needed / items, None):,}."
        check_room(f"replay of {items:,} items needs up to", needed, None, cure)


def check_fits_devices(sampling: Uniform | Queue, devices: int, free: int | None, size: int) -> None:
    """Refuses a store of `size` bytes on each device if they cannot hold it."""
    needed, held, cure = bytes_for_store(size, devices, free), "", "Lower num_envs, or the length of sequences."
    if isinstance(sampling, Uniform):
        held, fitting = f" of {sampling.capacity:,} items", how_many_fit(needed / sampling.capacity, free)
        cure = f"Lower replay_size to under {fitting:,}, or add --replay reverb, "
        cure += "which trains in the host loop and compresses images."
    copy = "with the copy that a checkpoint is written from, " if free is None else ""
    check_room(f"replay{held} does not fit the device: {copy}it needs", needed, free, cure)


def bytes_for_store(size: int, devices: int, free: int | None) -> float:
    return size * (_ROOM_TO_SAVE_FROM_DEVICES * devices if free is None else _ROOM_TO_LEARN)


def how_many_fit(needed: float, free: int | None) -> int:
    return int((_memory() if free is None else free) // needed)


def _memory() -> int:
    limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
