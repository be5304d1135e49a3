"""Holds a batch's seeds, actions and results in memory that the run shares with its workers."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from ..specs.spaces import Nest, flatten, unflatten
from ..specs.spec import EnvironmentSpec
from .pools import Outcome

Rows = slice | Sequence[int]
RowType = tuple[tuple[int, ...], DTypeLike]  # the shape and type of an array's rows
_CACHE_LINE = 64


def unnamed_file() -> IO[bytes]:
    """Opens a file that has no name, so that nothing is left of it however the processes end."""
    return open(os.memfd_create("troupe"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def row_types(spec: EnvironmentSpec) -> tuple[list[RowType], list[RowType]]:
    """Describes each array of one environment's action, in its own form, and of its observation, in the agent's."""
    actions = [(each.shape, each.dtype) for each in flatten(spec.action, spec.action)]
    return actions, [(each.shape, each.observed_dtype) for each in flatten(spec.observation, spec.observation)]


class SharedBatch:
    """Maps `file` as arrays with a row for each of `count` environments. All that is read from it is a copy.

    The run and a worker take turns with that worker's rows, so no lock is needed.
    """

    def __init__(self, file: IO[bytes], spec: EnvironmentSpec, count: int, info_keys: Sequence[str]) -> None:
        self._spec = spec
        actions, observations = row_types(spec)
        scalars = [((), dtype) for dtype in (bool, np.int64, np.float64, np.float32, bool)]
        arrays = _map(file, count, [*scalars, ((len(info_keys) + 1,), np.float64), *actions, *observations])
        self.is_asked, self.seeds, self._rewards, self._discounts, self._ended, self._info, *arrays = arrays
        self._actions, self._observations = arrays[: len(actions)], arrays[len(actions) :]

    def write_actions(self, rows: Rows, actions: Nest) -> None:
        _write(self._actions, rows, flatten(self._spec.action, actions))

    def read_actions(self, rows: Rows) -> Nest:
        return unflatten(self._spec.action, _read(self._actions, rows))

    def write_observations(self, rows: Rows, observations: Nest) -> None:
        _write(self._observations, rows, flatten(self._spec.observation, observations))

    def read_observations(self, rows: Rows) -> Nest:
        return unflatten(self._spec.observation, _read(self._observations, rows))

    def write_outcome(self, rows: Rows, outcome: Outcome) -> None:
        self.write_observations(rows, outcome.observation)
        self._rewards[rows], self._discounts[rows], self._ended[rows] = outcome.reward, outcome.discount, outcome.last
        self._info[rows] = np.nan if outcome.info is None else outcome.info

    def read_outcome(self, rows: Rows) -> Outcome:
        rewards, discounts, ended, info = _read([self._rewards, self._discounts, self._ended, self._info], rows)
        return Outcome(self.read_observations(rows), rewards, discounts, ended, rewards, info)


def _write(arrays: Sequence[np.ndarray], rows: Rows, values: Sequence[np.ndarray]) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[rows] = value


def _read(arrays: Sequence[np.ndarray], rows: Rows) -> list[np.ndarray]:
    return [array[rows].copy() for array in arrays]


def _map(file: IO[bytes], count: int, rows: Sequence[RowType]) -> list[np.ndarray]:
    """Lays out an array of `count` rows for each of these types of row."""
    sizes = [count * math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in rows]
    *offsets, total = np.cumsum([0, *(size + -size % _CACHE_LINE for size in sizes)]).tolist()
    if os.fstat(file.fileno()).st_size < total:
        file.truncate(total)
    memory = mmap.mmap(file.fileno(), total)
    return [np.ndarray((count, *shape), dtype, memory, at) for (shape, dtype), at in zip(rows, offsets, strict=True)]
