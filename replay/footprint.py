"""Refuse tables that could not fit in memory once full."""

from collections.abc import Iterable
from pathlib import Path

import psutil

from ..runtime.errors import TroupeError, readable_size
from .packing import Packer
from .table_specs import Prioritized, TableSpec, Uniform

_REVERB_BYTES_PER_ITEM = 1000
_SUM_TREE_BYTES_PER_ITEM = 32
_ROOM_TO_SAVE = 1.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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


def _memory() -> int:
    limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
