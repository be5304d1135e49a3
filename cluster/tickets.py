"""Batches for the learner from a table that remote actors fill."""

import math
import time

import numpy as np

from ..experiments.training import Training
from ..replay.items import concatenate, select
from ..replay.packing import Packer
from ..replay.reverb.client import Client
from ..replay.reverb.reader import Reader
from ..replay.tables import Queue, Sample
from . import control
from .coordinator import Coordinator

_SECONDS_UNTIL_A_TICKET_IS_LOST = 1.5


class Feed:
    """Drops queued items that are too old, and asks on-policy actors for exactly the rollouts it needs."""

    def __init__(
        self, training: Training, client: Client, reader: Reader, packer: Packer, coordinator: Coordinator
    ) -> None:
        self._learner, self._client, self._packer, self._coordinator = (training.learner, client, packer, coordinator)
        self._reader: Reader | None = reader
        table = training.blueprint.agent.table
        self._on_policy, self._items_per_ticket = table.on_policy, training.blueprint.config.num_envs
        self._max_lag = (
            math.inf if not isinstance(table.sampling, Queue) else 0 if table.on_policy else training.run.max_policy_lag
        )
        self._kept: list[Sample] = []
        self._asked_for_version, self._active_at = -1, 0.0
        self.dropped = self.sampled = self.total_lag = 0

    def next(self) -> Sample | None:
        """A call's worth of items, or None after a short wait."""
        size, version = self._learner.items_per_call, self._learner.steps
        missing = size - sum(len(sample.keys) for sample in self._kept)
        self._reader = self._reader or Reader(self._client, self._packer)
        if self._on_policy:
            self._issue_tickets(missing - self._reader.available)
        if (sample := self._reader.read(missing, 2 * control.TICK_SECONDS)) is None:
            return None
        is_fresh = version - sample.items.version <= self._max_lag
        self._kept.append(sample if is_fresh.all() else select(sample, is_fresh))
        if not is_fresh.all():
            self.dropped += int(np.count_nonzero(~is_fresh))
            return None
        sample, self._kept = concatenate(self._kept), []
        self._reader.request(size)  # arrives while the device computes
        self.sampled += size
        self.total_lag += int((version - sample.items.version).sum(dtype=np.int64))
        return sample

    def close(self) -> None:
        """Also after a broken connection: the next call opens a new stream."""
        if self._reader:
            self._reader.close()
            self._reader = None

    def _issue_tickets(self, missing: int) -> None:
        """Once for each version, and again if the actors that took them have gone."""
        now, version = time.monotonic(), self._learner.steps
        actors = self._coordinator.present(_SECONDS_UNTIL_A_TICKET_IS_LOST)
        if self._coordinator.tables[control.TICKETS].size or any(actor.is_rolling_out for actor in actors):
            self._active_at = now
        if version != self._asked_for_version or now - self._active_at > _SECONDS_UNTIL_A_TICKET_IS_LOST:
            self._asked_for_version, self._active_at = version, now
            for _ in range(math.ceil(missing / self._items_per_ticket)):
                control.send(self._client, control.TICKETS, {"version": version})
