"""Describes the tables that a server is asked to build."""

import dataclasses
import json
import math
from collections.abc import Sequence

from ..packing import Packer
from ..table_specs import MAIN, Prioritized, Queue, Uniform

NO_LIMIT = 2**30
Column = tuple[str, Sequence[int | None]]  # the name and shape of an array of uint8


@dataclasses.dataclass(frozen=True)
class ServerTable:
    """By default, a table keeps only its latest item."""

    name: str
    capacity: int = 1
    queue: bool = False
    priority_exponent: float | None = None
    rate_limit: tuple[float, int, float] | None = None  # samples per insert, minimum size, and tolerance in samples
    restored: bool = False  # whether it keeps the items that a checkpoint brings
    columns: Sequence[Column] = ()  # its signature


def items_table(
    sampling: Uniform | Queue,
    items_per_call: int | None = None,
    name: str = MAIN,
    shards: int = 1,
    columns: Sequence[Column] = (),
) -> ServerTable:
    """Describes one shard of a table of items. With `items_per_call`, a queue or a lone shard enforces the pace."""
    pace = sampling.pace
    if isinstance(sampling, Queue):
        capacity = math.ceil(pace.slack(items_per_call) / shards) if items_per_call else NO_LIMIT
        return ServerTable(name, capacity, queue=True, restored=True, columns=columns)
    exponent = sampling.priority_exponent if isinstance(sampling, Prioritized) else None
    table = ServerTable(name, math.ceil(sampling.capacity / shards), False, exponent, restored=True, columns=columns)
    if items_per_call and shards == 1:
        return dataclasses.replace(
            table, rate_limit=(pace.samples_per_insert, pace.min_size, pace.slack(items_per_call))
        )
    return table


def columns_of(packer: Packer) -> list[Column]:
    """Returns an item's row, whose name says in JSON what it holds, and then its distinct frames of each size."""
    row = packer.row_type
    fields = [[name, row[name].base.str, row[name].shape] for name in row.names or ()]
    fields += [[each.name, "<u4", [math.prod(each.shape) // each.frame_size]] for each in packer.images]
    layout = {"fields": fields, "images": {each.name: each.shape for each in packer.images}}
    frames = [(f"frames of {size} bytes", (None, size)) for size in sorted(set(packer.frame_sizes))]
    return [(json.dumps(layout), (packer.row_bytes + 4 * packer.frame_count,)), *frames]
