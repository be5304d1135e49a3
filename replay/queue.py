"""A queue in memory. Its items are soon used, so they are kept as they came: nothing is hashed or compressed."""

import collections
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .items import Item, concatenate, select
from .memory import MemoryTable
from .packing import Packer
from .saved import saved_items, saved_rings
from .table_specs import TableSpec
from .tables import Sample, Table


class MemoryQueue(Table):
    """An item's key is the number of items before it. It is saved as a `MemoryTable` is."""

    def __init__(self, spec: TableSpec, packer: Packer) -> None:
        super().__init__(spec, packer)
        self._batches: collections.deque[Item] = collections.deque()
        self._oldest = self._size = 0

    def size(self) -> int:
        return self._size

    def saves_quickly(self) -> bool:
        """Its items must never be parted from their episodes."""
        return True

    def insert(self, items: Item, priority: float | None = None) -> None:
        """Check a batch of items and add a copy of it, since the caller may write to its arrays again."""
        super().insert(items, priority)
        if items.size:
            self._batches[-1] = jax.tree.map(np.array, self._batches[-1])

    def _insert(self, items: Item, priority: float) -> None:
        self._batches.append(self.packer.typed(items))
        self._size += items.size

    def _sample(self, count: int) -> Sample:
        self._refuse_too_few(count, self._size)
        taken, missing = [], count
        while missing:
            batch = self._batches.popleft()
            if batch.size > missing:
                self._batches.appendleft(select(batch, slice(missing, None)))
                batch = select(batch, slice(missing))
            taken.append(batch)
            missing -= batch.size
        keys = np.arange(self._oldest, self._oldest + count, dtype=np.uint64)
        self._oldest, self._size = self._oldest + count, self._size - count
        none = jax.tree.map(lambda leaf: leaf[None][:0], self.packer.blank)
        return Sample(concatenate(taken or [none]), keys, np.ones(count))

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        pass

    def _save(self, folder: Path) -> dict[str, Any]:
        ring = MemoryTable(self.spec, self.packer, [0], capacity=max(self._size, 1))
        for batch in self._batches:
            ring.append(self.packer.pack(batch), 1.0)
        return {"back_end": "memory", "rings": [ring.save_ring(folder, 0) | {"oldest": self._oldest}]}

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        saved = saved_rings(state)[0]
        self._close()
        self._oldest = saved["oldest"]
        for packed, _ in saved_items(state, folder, 0, self):
            self._insert(self.packer.unpack(packed), 1.0)

    def _close(self) -> None:
        self._batches.clear()
        self._size = 0
