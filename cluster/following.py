"""A learner process other than the first. It reads its share of each batch, and updates when it is told to."""

import contextlib
import os
import time
from typing import Any

from ..agents import Parts
from ..agents.building.plan import Plan
from ..configs.layers import load_config
from ..configs.run import RunConfig
from ..environments.specs.spec import EnvironmentSpec
from ..learners import Learner
from ..replay.reverb.client import ServerUnreachableError
from ..runtime.errors import RoleLostError, RoleSilentError
from ..runtime.interrupts import Interrupts
from ..runtime.keys import Key
from .control import TICK_SECONDS
from .followers import take_shared_state, update_together
from .learner_group import joining
from .learner_rank import LearnerRank
from .peer_connection import PeerConnection
from .server_discovery import reach_servers


def follow(run: RunConfig, config: Any, rank: LearnerRank, key: Key | None) -> str:
    """Until the leader ends the run. The two have checked that they name the same agent, network and loss."""
    with Interrupts() as interrupts, joining(run, config, rank, key) as group:
        (leader,) = group.connections
        leader.on_loss = lambda loss: _leave(rank, loss)
        with interrupts.deferred(), interrupts.patient():
            while not (description := leader.take("run", TICK_SECONDS)):
                if leader.take("order", 0):
                    return "The run ended before it began."
            plan = Plan.of(
                *load_config(description["config"], "the run's config"),
                EnvironmentSpec.from_json(description["spec"]),
                peers=group,
            )
            addresses = run.server_addresses or [f"{leader.other_host}:0"]
            servers = reach_servers(addresses, description["shards"], plan.run.timeout, key)
            with contextlib.closing(servers), plan.tables.through(servers, rate_limited=True) as table:
                learner = Parts(plan).learner(table)
                take_shared_state(learner, leader.take("bytes"))
                learner.warm_up()
                _learn(learner, leader, interrupts)
        return f"The run has ended, after {learner.steps:,} updates."


def _learn(learner: Learner, leader: PeerConnection, interrupts: Interrupts) -> None:
    is_ready, said_at = False, -1
    while True:
        if interrupts.received:  # the leader stops the run, and needs this process until it has
            leader.send("signal")
        try:
            if not is_ready:
                is_ready = learner.can_step(wait=2 * TICK_SECONDS if said_at == learner.steps else 0)
                said_at = learner.steps
                leader.send("status", is_ready=is_ready, **_status(learner))
            if order := leader.take("order", 2 * TICK_SECONDS if is_ready else 0):
                if order.get("is_over"):
                    return
                is_ready = False
                update_together(learner, order["env_steps"])
        except ServerUnreachableError:  # the leader mends the servers, or ends the run
            if leader.take("order", 0):
                return
            time.sleep(2 * TICK_SECONDS)


def _status(learner: Learner) -> dict[str, Any]:
    return {
        "steps": learner.steps,
        "missing": learner.inserts_missing(),
        "dropped": learner.dropped_items,
        "max_priorities": {name: table.max_priority for name, table in learner.feed.table.by_name.items()},
    }


def _leave(rank: LearnerRank, loss: RoleLostError) -> None:
    """At once: JAX would abort this process in a moment, and name no cause."""
    rank.tell(lost_leader=str(loss), leader_is_silent=isinstance(loss, RoleSilentError))
    os._exit(1)
