"""Ask on-policy actors for exactly the rollouts that the learner needs."""

import math

from ..replay.reverb import messages
from ..replay.reverb.client import Client
from . import control
from .coordinator import Coordinator

_SECONDS_UNTIL_A_REQUEST_IS_LOST = 1.5


class RolloutRequests:
    def __init__(self, client: Client, coordinator: Coordinator, items_each: int) -> None:
        self._client, self._coordinator, self._items_each = client, coordinator, items_each
        self._asked_for_version, self._active_at = -1, 0.0

    def issue(self, version: int, items_missing: int) -> None:
        """Once for each version, and again if the actors that took them have gone."""
        coordinator = self._coordinator
        now, patience = coordinator.clock.now(), _SECONDS_UNTIL_A_REQUEST_IS_LOST + 2 * coordinator.tick
        if coordinator.requests_waiting or any(actor.is_rolling_out for actor in coordinator.present(patience)):
            self._active_at = now
        if version != self._asked_for_version or now - self._active_at > patience:
            self._asked_for_version, self._active_at = version, now
            if count := math.ceil(items_missing / self._items_each):
                messages.send(self._client, control.ROLLOUT_REQUESTS, {"version": version}, copies=count)
