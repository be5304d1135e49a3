"""Replay in NumPy arrays, inside the process, with seeded sampling."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .items import Item
from .packing import Packed, Packer, distinct_frames
from .sum_tree import SumTree
from .tables import SMALLEST_PRIORITY, Prioritized, Queue, Sample, Uniform


class MemoryTable:
    """A ring of rows. An item's key is the number of items before it."""

    def __init__(self, sampling: Uniform | Queue, packer: Packer, seed: Sequence[int]) -> None:
        self._sampling, self._packer = sampling, packer
        self._random = np.random.default_rng(list(seed))
        self._oldest = self._next = 0
        self._allocate(sampling.capacity if isinstance(sampling, Uniform) else 1)
        self._exponent = sampling.priority_exponent if isinstance(sampling, Prioritized) else None
        self._tree = SumTree(1 if self._exponent is None else self._capacity)

    def insert(self, items: Item, priority: float = 1.0) -> None:
        packed = self._packer.pack(items)
        if isinstance(self._sampling, Queue) and self.size() + items.size > self._capacity:
            keys = np.arange(self._oldest, self._next)
            held = self._read(keys)
            self._allocate(2 * (self.size() + items.size))
            self._write(keys, held)
        keys = np.arange(self._next, self._next + items.size)[-self._capacity :]
        self._write(keys, Packed(*(part[-self._capacity :] for part in packed)))
        self._next += items.size
        self._oldest = max(self._oldest, self._next - self._capacity)
        if self._exponent is not None:
            self._tree.set(keys % self._capacity, max(priority, SMALLEST_PRIORITY) ** self._exponent)

    def sample(self, count: int) -> Sample:
        if self.size() < (count if isinstance(self._sampling, Queue) else 1):
            raise ValueError(f"cannot sample {count} items from a table of {self.size()}")
        if isinstance(self._sampling, Queue):
            keys, probabilities = np.arange(self._oldest, self._oldest + count), np.ones(count)
            self._oldest += count
        elif self._exponent is None:
            keys = self._random.integers(self._oldest, self._next, count)
            probabilities = np.full(count, 1 / self.size())
        else:
            slots = self._tree.find(self._random.random(count))
            keys = self._oldest + (slots - self._oldest) % self._capacity
            probabilities = self._tree.get(slots) / self._tree.total
        return Sample(self._packer.unpack(self._read(keys)), keys.astype(np.uint64), probabilities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        if self._exponent is not None:
            held = keys >= self._oldest
            weights = np.maximum(priorities[held].astype(np.float64), SMALLEST_PRIORITY) ** self._exponent
            self._tree.set(keys[held].astype(np.int64) % self._capacity, weights)

    def size(self) -> int:
        return self._next - self._oldest

    def save(self, folder: Path) -> dict[str, Any]:
        keys = np.arange(self._oldest, self._next)
        rows, frames = self._read(keys)
        distinct, frame_index = distinct_frames(frames)
        return {
            "back_end": "memory",
            "random": self._random.bit_generator.state,
            "oldest": self._oldest,
            "rows": rows,
            "frame_index": frame_index,
            "frame_sizes": np.array([len(frame) for frame in distinct], np.int64),
            "frame_data": np.frombuffer(b"".join(distinct), np.uint8),
            "weights": None if self._exponent is None else self._tree.get(keys % self._capacity),
        }

    def restore(self, state: dict[str, Any]) -> None:
        packed = saved_items(state)
        self._random.bit_generator.state = state["random"]
        self._oldest, self._next = state["oldest"], state["oldest"] + len(packed.rows)
        self._allocate(max(self._capacity, self.size()))
        keys = np.arange(self._oldest, self._next)
        self._write(keys, packed)
        if self._exponent is not None:
            self._tree.set(keys % self._capacity, state["weights"])

    def close(self) -> None:
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows = np.empty((capacity, self._packer.row_bytes), np.uint8)
        self._frames = np.empty((capacity, self._packer.frame_count), object)

    def _read(self, keys: np.ndarray) -> Packed:
        slots = keys % self._capacity
        return Packed(self._rows.take(slots, axis=0), self._frames.take(slots, axis=0))

    def _write(self, keys: np.ndarray, packed: Packed) -> None:
        self._rows[keys % self._capacity], self._frames[keys % self._capacity] = packed


def saved_items(state: dict[str, Any]) -> Packed:
    """The items in what `MemoryTable.save` returned, oldest first."""
    edges = [0, *np.cumsum(state["frame_sizes"]).tolist()]
    frames = [state["frame_data"][start:end].tobytes() for start, end in itertools.pairwise(edges)]
    return Packed(state["rows"], np.array(frames, object)[state["frame_index"]])
