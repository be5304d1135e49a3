"""The leader's side of learning together: it hands out the state, waits until all have a batch, and orders updates."""

import io
import signal
from typing import Any

import jax
import numpy as np

from ..learners import Learner
from ..replay.reverb.client import ServerUnreachableError
from ..runtime.errors import RoleLostError
from .learner_group import LearnerGroup


class Followers:
    """Without a group there are none, and the learner goes at its own pace."""

    def __init__(self, group: LearnerGroup | None, learner: Learner) -> None:
        self._learner, self._connections = learner, group.connections if group else []
        self._latest: list[dict[str, Any]] = [{"steps": -1, "dropped": 0} for _ in self._connections]

    def start(self, description: dict[str, Any]) -> None:
        for connection in self._connections:
            connection.send("run", **description)
            connection.send_bytes(shared_state(self._learner))

    def check(self) -> None:
        for connection in self._connections:
            if connection.take("signal", wait=0):
                signal.raise_signal(signal.SIGTERM)

    @property
    def dropped_items(self) -> int:
        return sum(status["dropped"] for status in self._latest)

    def inserts_missing(self, wait: float) -> int | None:
        """The items that they need for the next update, once all have said."""
        for place, status in enumerate(self._latest):
            if self._hear(place, wait * (status["steps"] != self._learner.steps))["steps"] != self._learner.steps:
                return None
        return sum(status["missing"] for status in self._latest)

    def are_ready(self, wait: float) -> bool:
        return all(self._is_ready(self._hear(place, wait)) for place in range(len(self._connections)))

    def update(self, env_steps: int) -> None:
        for connection in self._connections:
            connection.send("order", env_steps=env_steps)
        update_together(self._learner, env_steps) if self._connections else self._learner.update(env_steps)

    def _hear(self, place: int, wait: float) -> dict[str, Any]:
        tables = self._learner.feed.table.by_name
        while not self._is_ready(self._latest[place]) and (status := self._connections[place].take("status", wait)):
            self._latest[place], wait = status, 0
            for name, priority in status["max_priorities"].items():
                tables[name].max_priority = max(tables[name].max_priority, priority)
        return self._latest[place]

    def _is_ready(self, status: dict[str, Any]) -> bool:
        return status["steps"] == self._learner.steps and status["is_ready"]


def update_together(learner: Learner, env_steps: int) -> None:
    before = learner.steps
    try:
        learner.update(env_steps)
    except ServerUnreachableError as error:
        if learner.steps == before:
            raise RoleLostError(f"a learner could not join an update that the others had begun: {error}") from None
        raise


def shared_state(learner: Learner) -> bytes:
    """All but the items that wait for an update, which are each learner's own."""
    np.savez(file := io.BytesIO(), *jax.tree.leaves(learner.state() | {"waiting": []}))
    return file.getvalue()


def take_shared_state(learner: Learner, data: bytes) -> None:
    structure = jax.tree.structure(learner.state() | {"waiting": []})
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        state = jax.tree.unflatten(structure, list(arrays.values()))
    learner.load_state(state | {"scheduled_steps": int(state["scheduled_steps"])})
