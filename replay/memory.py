"""Replay in NumPy arrays, inside the process, with seeded sampling."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .items import Item
from .packing import Packed, Packer, distinct_frames
from .saved import items_per_piece, record_type, saved_items, saved_rings
from .sum_tree import SumTree
from .table_specs import SMALLEST_PRIORITY, Prioritized, TableSpec, Uniform
from .tables import BYTES_SAVED_QUICKLY, Sample, Table


class MemoryTable(Table):
    """A ring of rows. An item's key is the number of items before it."""

    def __init__(
        self,
        spec: TableSpec,
        packer: Packer,
        seed: Sequence[int],
        sides: Mapping[str, "MemoryTable"] | None = None,
        capacity: int | None = None,
    ) -> None:
        """A queue has no `capacity` of its own, and needs one to have its items saved from here."""
        super().__init__(spec, packer, sides)
        self._rings = [self, *(sides or {}).values()]
        self._random = np.random.default_rng(list(seed))
        self._exponent = spec.sampling.priority_exponent if isinstance(spec.sampling, Prioritized) else None
        self._oldest = self._next = 0
        self._allocate(spec.sampling.capacity if isinstance(spec.sampling, Uniform) else capacity or 1)

    def size(self) -> int:
        return self._next - self._oldest

    def saves_quickly(self) -> bool:
        return sum(ring.size() * ring.packer.stored_bytes for ring in self._rings) < BYTES_SAVED_QUICKLY

    def _insert(self, items: Item, priority: float) -> None:
        self.append(self.packer.pack(items), priority ** (self._exponent or 0))

    def append(self, packed: Packed, weights: np.ndarray | float) -> None:
        """Hold these too, with no count towards the pace."""
        count = len(packed.rows)
        newest = slice(-self._capacity, None)
        keys = np.arange(self._next, self._next + count)[newest]
        self._write(keys, Packed(packed.rows[newest], packed.frames[newest]))
        self._next += count
        self._oldest = max(self._oldest, self._next - self._capacity)
        if self._exponent is not None:
            self._tree.set(keys % self._capacity, np.broadcast_to(weights, count)[newest])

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

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        if self._exponent is not None:
            held = keys >= self._oldest
            weights = np.maximum(priorities[held].astype(np.float64), SMALLEST_PRIORITY) ** self._exponent
            self._tree.set(keys[held].astype(np.int64) % self._capacity, weights)

    def _save(self, folder: Path) -> dict[str, Any]:
        rings = [ring.save_ring(folder, index) for index, ring in enumerate(self._rings)]
        return {"back_end": "memory", "rings": rings}

    def save_ring(self, folder: Path, index: int) -> dict[str, Any]:
        stem = folder / f"items-{index}"
        positions: dict[bytes, int] = {}
        step = items_per_piece(self.packer)
        with stem.with_suffix(".rows").open("wb") as file:
            for start in range(self._oldest, self._next, step):
                keys = np.arange(start, min(start + step, self._next))
                records, packed = np.empty(len(keys), record_type(self.packer)), self._read(keys)
                records["row"], records["frames"] = packed.rows, distinct_frames(packed.frames, positions)
                records["weight"] = 1.0 if self._exponent is None else self._tree.get(keys % self._capacity)
                file.write(records.tobytes())
        with stem.with_suffix(".frames").open("wb") as file:
            file.writelines(positions)
        sizes = np.fromiter(map(len, positions), np.uint32, len(positions))
        return {"random": self._random.bit_generator.state, "oldest": self._oldest, "frame_sizes": sizes}

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        for index, (ring, saved) in enumerate(zip(self._rings, saved_rings(state), strict=True)):
            ring._random.bit_generator.state = saved["random"]
            ring._oldest = ring._next = saved["oldest"]
            ring._allocate(ring._capacity)
            for packed, weights in saved_items(state, folder, index, ring):
                ring.append(packed, weights)

    def _close(self) -> None:
        self._oldest = self._next
        self._allocate(1)

    def _allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows = np.empty((capacity, self.packer.row_bytes), np.uint8)
        self._frames = np.empty((capacity, self.packer.frame_count), object)
        self._tree = SumTree(1 if self._exponent is None else capacity)

    def _read(self, keys: np.ndarray) -> Packed:
        slots = keys % self._capacity
        return Packed(self._rows.take(slots, axis=0), self._frames.take(slots, axis=0))

    def _write(self, keys: np.ndarray, packed: Packed) -> None:
        self._rows[keys % self._capacity], self._frames[keys % self._capacity] = packed
