"""Ask on-policy actors for exactly the rollouts that the learner needs."""

import math

from ..replay.reverb import messages
from ..replay.reverb.client import Client
from . import control
from .coordinator import Coordinator

_SECONDS_UNTIL_A_TICKET_IS_LOST = 1.5


class Tickets:
    def __init__(self, client: Client, coordinator: Coordinator, items_each: int) -> None:
        self._client, self._coordinator, self._items_each = client, coordinator, items_each
        self._asked_for_version, self._active_at = -1, 0.0

    def issue(self, version: int, items_missing: int) -> None:
        """Once for each version, and again if the actors that took them have gone."""
        now, actors = self._coordinator.clock.now(), self._coordinator.present(_SECONDS_UNTIL_A_TICKET_IS_LOST)
        if self._coordinator.tables[control.TICKETS].size or any(actor.is_rolling_out for actor in actors):
            self._active_at = now
        if version != self._asked_for_version or now - self._active_at > _SECONDS_UNTIL_A_TICKET_IS_LOST:
            self._asked_for_version, self._active_at = version, now
            for _ in range(math.ceil(items_missing / self._items_each)):
                messages.send(self._client, control.TICKETS, {"version": version})
