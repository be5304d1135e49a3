"""The leader orders each update, once every follower has its share of the batch. This file holds both sides."""

import contextlib
import io
import os
import signal
import time
from typing import Any

import jax
import numpy as np

from ..agents import Parts
from ..configs.run import RunConfig
from ..learners import Learner
from ..replay.reverb.client import ServerUnreachableError
from ..replay.reverb.messages import TICK_SECONDS
from ..replay.reverb.servers import Servers
from ..runtime.errors import RoleLostError, RoleSilentError
from ..runtime.interrupts import Interrupts
from ..runtime.keys import Key
from .learner_group import LearnerGroup, PeerConnection, joining
from .learner_rank import LearnerRank
from .remote_work import plan_from


class Followers:
    """The leader's side. It sends each follower the run's `description` and its own state. A lone learner has none."""

    def __init__(self, group: LearnerGroup | None, learner: Learner, description: dict[str, Any]) -> None:
        self._learner, self._connections = learner, group.connections if group else []
        self._statuses: list[dict[str, Any]] = [{"steps": -1, "dropped": 0} for _ in self._connections]
        if group:
            np.savez(state := io.BytesIO(), *jax.tree.leaves(_shared_state(learner)))
            group.tell("order", data=state.getvalue(), **description)

    @property
    def dropped_items(self) -> int:
        return sum(status["dropped"] for status in self._statuses)

    def check(self) -> None:
        """Raises if a follower is lost, and stops the run if one has had a signal."""
        if any(connection.take("signal", wait=0) for connection in self._connections):
            signal.raise_signal(signal.SIGTERM)

    def inserts_missing(self, wait: float) -> int | None:
        """Returns the items that the followers need for the next update, or None until all have said."""
        for index, status in enumerate(self._statuses):
            if self._hear(index, wait * (status["steps"] != self._learner.steps))["steps"] != self._learner.steps:
                return None
        return sum(status["missing"] for status in self._statuses)

    def are_ready(self, wait: float) -> bool:
        return all(self._is_ready(self._hear(index, wait)) for index in range(len(self._connections)))

    def update(self, env_steps: int) -> None:
        for connection in self._connections:
            connection.send("order", env_steps=env_steps)
        _update_together(self._learner, env_steps) if self._connections else self._learner.update(env_steps)

    def _hear(self, index: int, wait: float) -> dict[str, Any]:
        tables = self._learner.feed.table.by_name
        while not self._is_ready(self._statuses[index]) and (status := self._connections[index].take("status", wait)):
            self._statuses[index], wait = status, 0
            for name, priority in status["max_priorities"].items():
                tables[name].max_priority = max(tables[name].max_priority, priority)
        return self._statuses[index]

    def _is_ready(self, status: dict[str, Any]) -> bool:
        return status["steps"] == self._learner.steps and status["is_ready"]


def follow(run: RunConfig, config: Any, rank: LearnerRank, key: Key | None) -> str:
    """Acts as a follower until the leader ends the run, and returns a summary."""

    def leave(loss: RoleLostError) -> None:  # at once, since JAX would abort this process and name no cause
        rank.tell(end="silent" if isinstance(loss, RoleSilentError) else "lost", message=str(loss))
        os._exit(1)

    with Interrupts() as interrupts, joining(run, config, rank, key) as group:
        (leader,) = group.connections
        leader.on_loss = leave
        with interrupts.deferred(), interrupts.patient():
            if (first := leader.take("order")).get("is_over"):
                return "The run ended before it began."
            plan = plan_from(first, group)
            servers = Servers(run.server_addresses or first["shards"], plan.run.timeout, key)
            with contextlib.closing(servers), plan.tables.through(servers, rate_limited=True) as table:
                servers.check_labels()
                learner = Parts(plan).learner(table)
                with np.load(io.BytesIO(first.pop("data")), allow_pickle=False) as arrays:
                    state = jax.tree.unflatten(jax.tree.structure(_shared_state(learner)), list(arrays.values()))
                learner.load_state(state | {"scheduled_steps": int(state["scheduled_steps"])})
                learner.warm_up()
                _take_orders(learner, leader, interrupts)
        return f"The run has ended, after {learner.steps:,} updates."


def _take_orders(learner: Learner, leader: PeerConnection, interrupts: Interrupts) -> None:
    is_ready, reported_at = False, -1
    while True:
        if interrupts.received:  # the leader stops the run, and needs this process until it has
            leader.send("signal")
        try:
            if not is_ready:
                is_ready = learner.can_step(wait=2 * TICK_SECONDS if reported_at == learner.steps else 0)
                reported_at = learner.steps
                status = {
                    "steps": learner.steps,
                    "missing": learner.inserts_missing(),
                    "dropped": learner.dropped_items,
                }
                priorities = {name: table.max_priority for name, table in learner.feed.table.by_name.items()}
                leader.send("status", b"", is_ready=is_ready, max_priorities=priorities, **status)
            if order := leader.take("order", 2 * TICK_SECONDS if is_ready else 0):
                if order.get("is_over"):
                    return
                is_ready = False
                _update_together(learner, order["env_steps"])
        except ServerUnreachableError:  # the leader restarts the server, or ends the run
            if leader.take("order", 0):
                return
            time.sleep(2 * TICK_SECONDS)


def _update_together(learner: Learner, env_steps: int) -> None:
    before = learner.steps
    try:
        learner.update(env_steps)
    except ServerUnreachableError as error:
        if learner.steps == before:
            raise RoleLostError(f"a learner could not join an update that the others had begun: {error}") from None
        raise


def _shared_state(learner: Learner) -> dict[str, Any]:
    """The items that wait for an update are each learner's own, so they are left out."""
    return learner.state() | {"waiting": []}
