"""Refuse what could not fit in memory, such as a table once it is full."""

from collections.abc import Iterable
from pathlib import Path

import psutil

from ..runtime.errors import TroupeError, readable_size
from .packing import Packer
from .table_specs import Prioritized, Queue, TableSpec, Uniform

_REVERB_BYTES_PER_ITEM = 1000
_SUM_TREE_BYTES_PER_ITEM = 32
_ROOM_TO_SAVE = 1.25
_ROOM_TO_SAVE_FROM_DEVICES = 2.25  # a checkpoint is written from a copy
_ROOM_TO_LEARN = 1.1
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLargeError(TroupeError):
    """A store would not fit its device."""


def check_fits(tables: Iterable[TableSpec], packer: Packer, on_reverb: bool) -> None:
    items, needed = 0, 0.0
    for table in tables:
        if isinstance(table.sampling, Uniform):
            item = packer.row_bytes + 8 * packer.frame_count + table.items.period * packer.frame_bytes_per_step
            item += _REVERB_BYTES_PER_ITEM * on_reverb
            item += _SUM_TREE_BYTES_PER_ITEM * isinstance(table.sampling, Prioritized)
            items += table.sampling.capacity
            needed += _ROOM_TO_SAVE * item * table.sampling.capacity
    if needed > (memory := _memory()):
        raise TroupeError(
            f"replay of {items:,} items needs up to {readable_size(needed)}, but this machine has "
            f"{readable_size(memory)}. Lower replay_size to under {int(items * memory / needed):,}."
        )


def check_fits_devices(sampling: Uniform | Queue, devices: int, free: int | None, size: int) -> None:
    """For a store of `size` bytes on each device, which has `free` bytes, or else shares the machine's memory."""
    needed, (room, holder) = bytes_for_store(size, devices, free), _room(free)
    if needed > room:
        held, advice = "", "Lower num_envs, or the length of sequences."
        copy = " with the copy that a checkpoint is written from" if free is None else ""
        if isinstance(sampling, Uniform):
            held = f" of {sampling.capacity:,} items"
            advice = (
                f"Lower replay_size to under {int(sampling.capacity * room / needed):,}, or add --replay reverb, "
                "which trains in the host loop and compresses images."
            )
        raise TooLargeError(
            f"replay{held} does not fit the device: it needs {readable_size(needed)}{copy}, "
            f"but {holder} {readable_size(room)}. {advice}"
        )


def bytes_for_store(size: int, devices: int, free: int | None) -> float:
    return size * (_ROOM_TO_SAVE_FROM_DEVICES * devices if free is None else _ROOM_TO_LEARN)


def how_many_fit(needed: float, free: int | None) -> int:
    return int(_room(free)[0] // needed)


def check_room(what: str, needed: int, free: int | None, cure: str) -> None:
    """On a device that has `free` bytes, or else shares the machine's memory."""
    room, holder = _room(free)
    if needed > room:
        raise TroupeError(f"{what} needs over {readable_size(needed)}, but {holder} {readable_size(room)}. {cure}")


def _room(free: int | None) -> tuple[int, str]:
    return (_memory(), "this machine has") if free is None else (free, "a device has free")


def _memory() -> int:
    limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
