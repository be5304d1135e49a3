"""Works out how large a store's arrays must be."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from ..items import Item, Trajectory
from ..table_specs import TableSpec, Uniform
from .steps import RingShape
from .store import StoreShape

_SPARE_BYTES = 64_000_000  # for episodes' first observations; a small ring then has room for any number of them
_STEPS_FOR_A_SPARE_FRAME = 64


def shape_for_steps(
    spec: TableSpec,
    blank: Item,
    stack_axes: Sequence[int | None],
    *,
    devices: int,
    width: int,
    most_steps: int,
    per_draw: int,
    has_goals: bool = False,
) -> StoreShape:
    """Sizes one device's store, which takes up to `most_steps` of `width` environments, or gives `per_draw` items."""
    length, period = spec.items.length, spec.items.period
    if isinstance(spec.sampling, Uniform):
        capacity = max(spec.sampling.capacity // devices, 1)
        unfinished = period - 1 + most_steps
    else:  # a queue is drawn from as soon as it can be
        capacity, unfinished = per_draw + width - math.gcd(width, per_draw), 0
    rows = period * math.ceil(((math.ceil(capacity / width) - 1) * period + length + unfinished) / period)

    arrays = [each[0] if isinstance(blank, Trajectory) else each for each in jax.tree.leaves(blank.observation)]
    depths = [1 if axis is None else np.shape(each)[axis] for each, axis in zip(arrays, stack_axes, strict=True)]
    depth, row_bytes = max(depths), width * sum(each.nbytes // n for each, n in zip(arrays, depths, strict=True))
    spare = max(rows // _STEPS_FOR_A_SPARE_FRAME, _SPARE_BYTES // max(row_bytes, 1), 2 * depth * (length + unfinished))
    frame_rows = min(2 * depth * rows, rows + spare) if isinstance(spec.sampling, Uniform) else 2 * depth * rows
    return StoreShape(capacity, 0, RingShape(width, rows, frame_rows, tuple(stack_axes), depth), has_goals)
