"""The tables that a server is asked to build."""

import dataclasses
import json
import math
from collections.abc import Sequence

from ..pacing import Pace
from ..packing import Packer
from ..table_specs import MAIN, Prioritized, Queue, Uniform

_NO_LIMIT = 2**30
Column = tuple[str, Sequence[int | None]]  # the name and shape of an array of uint8


@dataclasses.dataclass(frozen=True)
class ServerTable:
    name: str
    capacity: int
    queue: bool = False
    priority_exponent: float | None = None
    samples_per_insert: float | None = None  # None: no rate limit
    min_size: int = 1
    slack: float = 0.0  # samples by which the ratio may be off
    restored: bool = False  # keeps what a checkpoint brings
    columns: Sequence[Column] = ()  # its signature

    def limited(self, pace: Pace, items_per_call: int) -> "ServerTable":
        """It holds those who insert and those who sample to each other's pace."""
        slack = pace.slack(items_per_call)
        return dataclasses.replace(
            self, samples_per_insert=pace.samples_per_insert, min_size=pace.min_size, slack=slack
        )

    def unlimited(self) -> "ServerTable":
        capacity = _NO_LIMIT if self.queue else self.capacity
        return dataclasses.replace(self, capacity=capacity, samples_per_insert=None, min_size=1, slack=0.0)


def items_table(
    sampling: Uniform | Queue,
    items_per_call: int | None = None,
    name: str = MAIN,
    shards: int = 1,
    columns: Sequence[Column] = (),
) -> ServerTable:
    """One shard of a table of items. With `items_per_call`, a queue or a lone shard keeps the pace."""
    if isinstance(sampling, Queue):
        capacity = math.ceil(sampling.pace.slack(items_per_call) / shards) if items_per_call else _NO_LIMIT
        return ServerTable(name, capacity, queue=True, restored=True, columns=columns)
    exponent = sampling.priority_exponent if isinstance(sampling, Prioritized) else None
    capacity = math.ceil(sampling.capacity / shards)
    table = ServerTable(name, capacity, priority_exponent=exponent, restored=True, columns=columns)
    return table.limited(sampling.pace, items_per_call) if items_per_call and shards == 1 else table


def columns_of(packer: Packer) -> list[Column]:
    """An item's row, whose name says in JSON what it holds, and then its distinct frames of each size."""
    fields = [
        [name, packer.row_type[name].base.str, packer.row_type[name].shape] for name in packer.row_type.names or ()
    ]
    fields += [[each.name, "<u4", [math.prod(each.shape) // each.frame_size]] for each in packer.images]
    layout = {"fields": fields, "images": {each.name: each.shape for each in packer.images}}
    frames = [(f"frames of {size} bytes", (None, size)) for size in sorted(set(packer.frame_sizes))]
    return [(json.dumps(layout), (packer.row_bytes + 4 * packer.frame_count,)), *frames]
