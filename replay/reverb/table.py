"""A Reverb table behind the same interface as a table in memory."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from ..items import Item, select
from ..memory import saved_items
from ..packing import Packer
from ..tables import SMALLEST_PRIORITY, Prioritized, Queue, Sample, Uniform
from .client import Client
from .reader import Reader
from .server import ITEMS
from .writer import Writer

SAVED_FOLDER = "reverb"
_BYTES_PER_WRITE = 4_000_000


class ReverbTable:
    """For a table without a rate limit, where any wait means that the server is in trouble."""

    def __init__(self, client: Client, sampling: Uniform | Queue, packer: Packer, owns_server: bool) -> None:
        self.client, self.reader, self._writer = client, Reader(client, packer), Writer(client, packer)
        self._sampling, self._packer, self._owns_server = sampling, packer, owns_server

    def insert(self, items: Item, priority: float = 1.0) -> None:
        for part in self._parts(items.size):
            self._flush()
            self._writer.write(select(items, part), max(priority, SMALLEST_PRIORITY))

    def sample(self, count: int) -> Sample:
        self._flush()
        while True:
            arrived = self.reader.available
            if sample := self.reader.read(count, self.client.timeout):
                return sample
            if self.reader.available == arrived:
                raise self.client.unreachable(f"no samples for {self.client.timeout:g} s")

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.client.update_priorities(ITEMS, keys, np.maximum(priorities, SMALLEST_PRIORITY))

    def size(self) -> int:
        self._flush()
        return self.client.tables()[ITEMS].size

    def save(self, folder: Path) -> dict[str, Any]:
        self._flush()
        saved = Path(self.client.checkpoint())
        if self._owns_server:
            (folder / SAVED_FOLDER).mkdir()
            # Reverb keeps the entry of its root whose name sorts last, which must be the next one it saves.
            shutil.move(saved, folder / SAVED_FOLDER / "0")
        return {"back_end": "reverb" if self._owns_server else "remote"}

    def copy_from_memory(self, state: dict[str, Any]) -> None:
        """Insert the items that a `MemoryTable` saved."""
        packed = saved_items(state)
        priorities = np.ones(len(packed.rows))
        if isinstance(self._sampling, Prioritized) and self._sampling.priority_exponent:
            priorities = state["weights"] ** (1 / self._sampling.priority_exponent)
        for part in self._parts(len(priorities)):
            self._writer.write_packed(select(packed, part), priorities[part])
            self._flush()

    def close(self) -> None:
        self.reader.close()
        self._writer.close()

    def _parts(self, count: int) -> list[slice]:
        size = max(_BYTES_PER_WRITE // (self._packer.row_bytes + 4000 * self._packer.frame_count + 200), 1)
        return [slice(start, start + size) for start in range(0, count, size)]

    def _flush(self) -> None:
        if not self._writer.flush(self.client.timeout):
            raise self.client.unreachable(f"inserts unconfirmed for {self.client.timeout:g} s")
