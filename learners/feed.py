"""Feeds a learner from a table on the host or in Reverb, and sends priorities back."""

from collections.abc import Mapping

import jax
import numpy as np

from ..replay.items import concatenate, select
from ..replay.table_specs import MAIN, Prioritized, SideTable, side_rows
from ..replay.tables import Draw, Sample, Table, in_batches, split_by_table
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
        self.table, self._batches, self._batch_size, self._max_lag = table, batches, batch_size, max_lag
        self._peers, self._side_rows = peers, {name: side_rows(side, batch_size) for name, side in sides.items()}
        if sum(self._side_rows.values()) >= batch_size:
            raise TroupeError(
                f"the shares of {' and '.join(sides)} leave the main table no part of a learner's {batch_size} rows "
                "of each batch. Raise batch_size, or use fewer learners."
            )
        samplings = {name: each.spec.sampling for name, each in table.by_name.items()}
        self._prioritized = {name: each for name, each in samplings.items() if isinstance(each, Prioritized)}
        self._fresh: list[Sample] = []  # items that have left the queue, and are young enough
        self.dropped = self.drawn = self.total_lag = 0

    def inserts_missing(self, calls: int) -> int:
        return self.table.inserts_missing(self._still_to_sample(calls))

    def is_ready(self, version: int, wait: float = 0.0) -> bool:
        if self._max_lag is None:
            return self.table.can_sample(self._still_to_sample(), wait)
        # An item's age shows only once it is out of the queue.
        self._drop_stale(version)
        while (missing := self._still_to_sample()) and self.table.can_sample(missing, wait):
            self._fresh.append(self.table.sample(missing))
            self._drop_stale(version)
            wait = 0.0
        return not missing

    def draw(self, version: int, progress: float) -> Draw:
        rows, samples = self._rows(), {}
        for name, count in rows.items():
            sample = concatenate(self._fresh) if self._fresh else self.table[name].sample(self._batches * count)
            samples[name], self._fresh = in_batches(sample, (self._batches, count)), []
        self.table.prefetch(self._batches * rows[MAIN])  # These arrive while the device computes.
        self.drawn += samples[MAIN].keys.size
        self.total_lag += int((version - samples[MAIN].items.version).sum(dtype=np.int64))
        weights = self._weights(samples, progress) if self._prioritized else {}
        return Draw.mix({name: Draw(each.items, weights.get(name), each.keys) for name, each in samples.items()}, np)

    def update_priorities(self, draw: Draw, priorities: jax.Array) -> None:
        """Sends priorities [devices, batches, B / devices] to their tables. A skipped update gives NaN."""
        joined = np.asarray(priorities).swapaxes(0, 1).reshape(self._batches, -1)
        for name, own in split_by_table(joined, {name: keys.shape[1] for name, keys in draw.slots.items()}).items():
            if name in self._prioritized:
                known = np.isfinite(own)
                self.table[name].update_priorities(draw.slots[name][known], own[known])

    def state(self) -> list[np.ndarray]:
        return jax.tree.leaves(concatenate(self._fresh)) if self._fresh else []

    def restore(self, state: list[np.ndarray]) -> None:
        like = Sample(self.table.packer.blank, np.zeros(0), np.zeros(0))
        self._fresh = [jax.tree.unflatten(jax.tree.structure(like), state)] if state else []
        # They may have waited for a call of another size, or in a run that checks their age where this one does not.
        if state and ((missing := self._still_to_sample()) < 0 or (missing > 0 and self._max_lag is None)):
            self.dropped += len(self._fresh.pop().keys)

    def _still_to_sample(self, calls: int = 1) -> int:
        return calls * self._batches * self._rows()[MAIN] - sum(len(sample.keys) for sample in self._fresh)

    def _drop_stale(self, version: int) -> None:
        for place, sample in enumerate(self._fresh):
            if not (is_fresh := abs(version - sample.items.version) <= self._max_lag).all():
                self.dropped += int(np.count_nonzero(~is_fresh))
                self._fresh[place] = select(sample, is_fresh)

    def _rows(self) -> dict[str, int]:
        """Returns how many rows of a batch each table gives now."""
        sides = {name: rows for name, rows in self._side_rows.items() if self.table[name].has_min_size()}
        return {MAIN: self._batch_size - sum(sides.values()), **sides}

    def _weights(self, samples: dict[str, Sample], progress: float) -> dict[str, np.ndarray]:
        """Returns each table's importance weights, scaled by the least likely item that any process has drawn."""
        least = self._peers.gather({name: each.probabilities.min(axis=-1).tolist() for name, each in samples.items()})
        weights = {name: np.ones(each.keys.shape, np.float32) for name, each in samples.items()}
        for name in samples.keys() & self._prioritized.keys():
            smallest = np.min([each[name] for each in least if name in each], axis=0)[:, None]
            weights[name] = self._prioritized[name].weights(samples[name].probabilities, progress, smallest)
        return weights
