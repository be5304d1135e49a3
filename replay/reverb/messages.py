"""Processes send each other messages through small Reverb tables, so that actors need no other service.

Every message but the parameters is JSON. Nothing that arrives is ever unpickled.
"""

import importlib.metadata
import json
from typing import Any

from ...runtime.errors import TroupeError
from .client import Client
from .server_tables import ServerTable

PROTOCOL = 6
TICK_SECONDS = 0.1  # how often a process polls for news
CALL_SECONDS = 3.0  # a message that takes longer is given up, and the connection is replaced
HEARTBEAT_SECONDS = 0.5  # a learner sends its status to every server at least this often
EVALUATOR = "evaluator"  # the evaluator's slot in reports; an actor's slot is its index

PARAMETERS = "acting"  # the latest snapshot for actors
STATUS = "status"  # a distributed learner's heartbeat, with its step count and how its run ended
RUN = "run"  # the run's config and specs
EVALUATING = "evaluating"  # the snapshot to evaluate next, with the run's step count as its version
CALLS = "calls"  # every call of the environments' methods that callbacks have asked for
REPORTS = "reports"  # from actors and the evaluator to the learner
ROLLOUT_REQUESTS = "rollout_requests"  # each asks an actor for one on-policy rollout
REQUESTS, REPLIES = "requests", "verdicts"  # to and from `troupe replay`, whose server alone has these two

MESSAGE_TABLES = [ServerTable(name) for name in (PARAMETERS, STATUS, RUN, EVALUATING, CALLS)]
MESSAGE_TABLES += [ServerTable(name, capacity=100_000, queue=True) for name in (REPORTS, ROLLOUT_REQUESTS)]


def version() -> str:
    return f"{importlib.metadata.version('troupe-rl')} (protocol {PROTOCOL})"


def send(client: Client, table: str, message: dict[str, Any], copies: int = 1) -> None:
    client.put(table, json.dumps(message).encode(), CALL_SECONDS, copies)


def receive(client: Client, table: str, count: int = 1, wait: float = 0.2) -> list[dict[str, Any]]:
    try:
        messages = [json.loads(message) for message in client.get(table, count, wait, CALL_SECONDS)]
        if not all(isinstance(message, dict) for message in messages):
            raise ValueError("not an object")
    except ValueError as error:
        raise TroupeError(f"the table '{table}' holds a message that Troupe did not write ({error}).") from None
    return messages
