"""Refuse a table that could not fit in memory once full."""

from pathlib import Path

import psutil

from ..runtime.errors import TroupeError, readable_size
from .packing import Packer
from .tables import Sequences, TableSpec, Uniform

_REVERB_BYTES_PER_ITEM = 1000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(table: TableSpec, packer: Packer, on_reverb: bool) -> None:
    if not isinstance(table.sampling, Uniform):
        return
    new_steps = table.items.period if isinstance(table.items, Sequences) else 1
    item = packer.row_bytes + 8 * packer.frame_count + new_steps * packer.frame_bytes_per_step
    item += _REVERB_BYTES_PER_ITEM * on_reverb
    needed, memory = item * table.sampling.capacity, _memory()
    if needed > memory:
        raise TroupeError(
            f"replay of {table.sampling.capacity:,} items needs up to {readable_size(needed)}, but this "
            f"machine has {readable_size(memory)}. Lower replay_size to under {memory // item:,}."
        )


def _memory() -> int:
    limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
