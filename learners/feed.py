"""Feeds a learner from a table on the host or in Reverb, and sends priorities back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..replay.items import concatenate, select
from ..replay.table_specs import MAIN, Prioritized, SideTable, side_rows
from ..replay.tables import Draw, Sample, Table
from ..runtime.errors import TroupeError
from .peers import ALONE, Peers


class Feed:
    """Draws a learner's batches. With `max_lag`, it drops queued items that were made more updates ago."""

    def __init__(
        self,
        table: Table,
        batches: int,
        batch_size: int,
        sides: Mapping[str, SideTable],
        max_lag: int | None,
        peers: Peers = ALONE,
    ) -> None:
        self._peers = peers
        self.table, self._batches, self._batch_size, self._max_lag = table, batches, batch_size, max_lag
        self._side_rows = {name: side_rows(side, batch_size) for name, side in sides.items()}
        if sum(self._side_rows.values()) >= batch_size:
            raise TroupeError(
                f"the shares of {' and '.join(sides)} leave the main table no part of a learner's {batch_size} rows "
                "of each batch. Raise batch_size, or use fewer learners."
            )
        self._fresh: list[Sample] = []  # items that have left the queue, and are young enough
        self.dropped = self.drawn = self.total_lag = 0

    def inserts_missing(self, calls: int) -> int:
        return self.table.inserts_missing(calls * self._batches * self._rows()[MAIN] - self._kept)

    def is_ready(self, version: int, wait: float = 0.0) -> bool:
        if self._max_lag is None:
            return self.table.can_sample(self._batches * self._rows()[MAIN], wait)
        # An item's age shows only once it is out of the queue.
        self._keep_fresh(version)
        while (missing := self._batches * self._batch_size - self._kept) and self.table.can_sample(missing, wait):
            self._fresh.append(self.table.sample(missing))
            self._keep_fresh(version)
            wait = 0.0
        return not missing

    def draw(self, version: int, progress: float) -> Draw:
        rows = self._rows()
        if self._fresh:
            samples, self._fresh = {MAIN: concatenate(self._fresh)}, []
        else:
            samples = {name: self.table[name].sample(self._batches * count) for name, count in rows.items()}
        self.table.prefetch(self._batches * rows[MAIN])  # arrives while the device computes
        self.drawn += len(samples[MAIN].keys)
        self.total_lag += int((version - samples[MAIN].items.version).sum(dtype=np.int64))
        is_prioritized = any(isinstance(table.spec.sampling, Prioritized) for table in self.table.by_name.values())
        weights = self._interleave(self._weights(samples, progress)) if is_prioritized else None
        keys = {name: sample.keys.reshape(self._batches, -1) for name, sample in samples.items()}
        return Draw(self._interleave([sample.items for sample in samples.values()]), weights, keys)

    def update_priorities(self, drawn: Draw, priorities: jax.Array) -> None:
        """Sends priorities [devices, batches, B / devices] to their tables. A skipped update gives NaN."""
        edges = np.cumsum([keys.shape[1] for keys in drawn.slots.values()])[:-1]
        by_table = np.split(np.asarray(priorities).swapaxes(0, 1).reshape(self._batches, -1), edges, axis=1)
        for (name, keys), own in zip(drawn.slots.items(), by_table, strict=True):
            if isinstance(self.table[name].spec.sampling, Prioritized):
                known = np.isfinite(own)
                self.table[name].update_priorities(keys[known], own[known])

    def state(self) -> list[np.ndarray]:
        return jax.tree.leaves(concatenate(self._fresh)) if self._fresh else []

    def restore(self, state: list[np.ndarray]) -> None:
        like = Sample(self.table.packer.blank, np.zeros(0), np.zeros(0))
        self._fresh = [jax.tree.unflatten(jax.tree.structure(like), state)] if state else []
        # They may have waited for a call of another size, or in a run that checks their age where this one does not.
        room = self._batches * self._batch_size - self._kept
        if room < 0 or (room > 0 and self._max_lag is None):
            self.dropped, self._fresh = self.dropped + self._kept, []

    @property
    def _kept(self) -> int:
        return sum(len(sample.keys) for sample in self._fresh)

    def _keep_fresh(self, version: int) -> None:
        for place, sample in enumerate(self._fresh):
            if not (is_fresh := abs(version - sample.items.version) <= self._max_lag).all():
                self.dropped += int(np.count_nonzero(~is_fresh))
                self._fresh[place] = select(sample, is_fresh)

    def _rows(self) -> dict[str, int]:
        """Returns how many rows of a batch each table gives now."""
        sides = {name: rows for name, rows in self._side_rows.items() if self.table[name].has_min_size()}
        return {MAIN: self._batch_size - sum(sides.values()), **sides}

    def _weights(self, samples: dict[str, Sample], progress: float) -> list[np.ndarray]:
        """Returns each table's importance weights, scaled by the least likely item that any process has drawn."""
        chances = {name: sample.probabilities.reshape(self._batches, -1) for name, sample in samples.items()}
        least = self._peers.gather({name: each.min(axis=-1).tolist() for name, each in chances.items()})
        weights = []
        for name, own in chances.items():
            if isinstance(sampling := self.table[name].spec.sampling, Prioritized):
                smallest = np.min([each[name] for each in least if name in each], axis=0)[:, None]
                weights.append(sampling.weights(own, progress, smallest).ravel())
            else:
                weights.append(np.ones(own.size, np.float32))
        return weights

    def _interleave(self, by_table: list[Any]) -> Any:
        """Joins the tables' samples so that each batch has its rows from every table."""

        def join(*leaves: np.ndarray) -> np.ndarray:
            batches = [leaf.reshape(self._batches, len(leaf) // self._batches, *leaf.shape[1:]) for leaf in leaves]
            return np.concatenate(batches, axis=1).reshape(sum(map(len, leaves)), *leaves[0].shape[1:])

        return by_table[0] if len(by_table) == 1 else jax.tree.map(join, *by_table)
