"""Tables in the memory of this process: a ring with seeded sampling, and a queue."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .items import Item, concatenate, select
from .packing import Packed, Packer
from .saved import LocalTable, items_per_piece, saved_items, write_items
from .sum_tree import SumTree
from .table_specs import SMALLEST_PRIORITY, Prioritized, TableSpec, Uniform
from .tables import Sample


class MemoryTable(LocalTable):
    """Holds the newest items in a ring of rows. An item's key is the number of items before it."""

    def __init__(
        self, spec: TableSpec, packer: Packer, seed: Sequence[int], sides: Mapping[str, "MemoryTable"] | None = None
    ) -> None:
        super().__init__(spec, packer, sides)
        assert isinstance(spec.sampling, Uniform)
        self._random = np.random.default_rng(list(seed))
        self._exponent = spec.sampling.priority_exponent if isinstance(spec.sampling, Prioritized) else None
        self._clear(spec.sampling.capacity)

    def size(self) -> int:
        return self._next - self._oldest

    def _clear(self, capacity: int, next_key: int = 0) -> None:
        self._capacity, self._oldest, self._next = capacity, next_key, next_key
        self._rows = np.empty((capacity, self.packer.row_bytes), np.uint8)
        self._frames = np.empty((capacity, self.packer.frame_count), object)
        self._tree = SumTree(1 if self._exponent is None else capacity)

    def _insert(self, items: Item, priority: float) -> None:
        self._append(self.packer.pack(items), priority ** (self._exponent or 0))

    def _append(self, packed: Packed, weights: np.ndarray | float) -> None:
        count, newest = len(packed.rows), slice(-self._capacity, None)
        slots = np.arange(self._next, self._next + count)[newest] % self._capacity
        self._rows[slots], self._frames[slots] = packed.rows[newest], packed.frames[newest]
        self._next += count
        self._oldest = max(self._oldest, self._next - self._capacity)
        if self._exponent is not None:
            self._tree.set(slots, np.broadcast_to(weights, count)[newest])

    def _sample(self, count: int) -> Sample:
        self._refuse_too_few(count, self.size())
        if self._exponent is None:
            keys = self._random.integers(self._oldest, self._next, count)
            probabilities = np.full(count, 1 / self.size())
        else:
            slots = self._tree.find(self._random.random(count))
            keys = self._oldest + (slots - self._oldest) % self._capacity
            probabilities = self._tree.get(slots) / self._tree.total
        return Sample(self.packer.unpack(self._read(keys)), keys.astype(np.uint64), probabilities)

    def _read(self, keys: np.ndarray) -> Packed:
        slots = keys % self._capacity
        return Packed(self._rows.take(slots, axis=0), self._frames.take(slots, axis=0))

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        if self._exponent is not None:
            held = keys >= self._oldest
            weights = np.maximum(priorities[held].astype(np.float64), SMALLEST_PRIORITY) ** self._exponent
            self._tree.set(keys[held].astype(np.int64) % self._capacity, weights)

    def _save_own(self, folder: Path, index: int) -> dict[str, Any]:
        def piece(start: int) -> tuple[Packed, Any]:
            keys = np.arange(start, min(start + step, self._next))
            return self._read(keys), 1.0 if self._exponent is None else self._tree.get(keys % self._capacity)

        step = items_per_piece(self.packer)
        pieces = map(piece, range(self._oldest, self._next, step))
        return write_items(pieces, folder, index, self.packer, self._random, self._oldest)

    def _restore_own(self, state: dict[str, Any], folder: Path, index: int) -> None:
        self._random.bit_generator.state = state["rings"][index]["random"]
        self._clear(self._capacity, state["rings"][index]["oldest"])
        for packed, weights in saved_items(state, folder, index, self):
            self._append(packed, weights)

    def _close(self) -> None:
        self._clear(1)


class MemoryQueue(LocalTable):
    """Gives each item once, in order. Its items are soon used, so it neither packs nor compresses them."""

    def __init__(self, spec: TableSpec, packer: Packer) -> None:
        super().__init__(spec, packer)
        self._batches: collections.deque[Item] = collections.deque()
        self._oldest = self._next = 0  # keys

    def size(self) -> int:
        return self._next - self._oldest

    def _insert(self, items: Item, priority: float) -> None:
        self._batches.append(self.packer.typed(items))
        self._next += items.size

    def _sample(self, count: int) -> Sample:
        self._refuse_too_few(count, self.size())
        taken, missing = [], count
        while missing:
            batch = self._batches.popleft()
            if batch.size > missing:
                self._batches.appendleft(select(batch, slice(missing, None)))
                batch = select(batch, slice(missing))
            taken.append(batch)
            missing -= batch.size
        self._oldest += count
        items = concatenate(taken) if taken else jax.tree.map(lambda leaf: leaf[None][:0], self.packer.blank)
        return Sample(items, np.arange(self._oldest - count, self._oldest, dtype=np.uint64), np.ones(count))

    def _save_own(self, folder: Path, index: int) -> dict[str, Any]:
        pieces = ((self.packer.pack(batch), 1.0) for batch in self._batches)
        return write_items(pieces, folder, index, self.packer, np.random.default_rng([0]), self._oldest)

    def _restore_own(self, state: dict[str, Any], folder: Path, index: int) -> None:
        self._close()
        self._oldest = self._next = state["rings"][index]["oldest"]
        for packed, _ in saved_items(state, folder, index, self):
            self._insert(self.packer.unpack(packed), 1.0)

    def _close(self) -> None:
        self._batches.clear()
        self._oldest = self._next
