"""The small tables through which roles coordinate, so that a run has one network service.

Messages are JSON, but for snapshots. Nothing that arrives is ever unpickled.
"""

import importlib.metadata
import json
from typing import Any

from ..actors.variables import Snapshot
from ..replay.reverb.client import Client
from ..replay.reverb.server import ServerTable
from ..runtime.errors import TroupeError

PROTOCOL = 1
TICK_SECONDS = 0.1
CALL_SECONDS = 3.0  # a control call that takes longer is given up, and the connection made anew

RUN = "run"  # the config and specs
STATUS = "status"  # the learner's heartbeat, step count, and how the run ended
ACTING = "acting"  # the latest snapshot for actors
EVALUATING = "evaluating"  # the snapshot to evaluate next, with the run's step count as its version
REPORTS = "reports"  # from actors and the evaluator
TICKETS = "tickets"  # each asks for one on-policy rollout
REQUESTS = "requests"  # a learner asks `troupe replay` for its table

CONTROL_TABLES = [
    *(ServerTable(name, capacity=1) for name in (RUN, STATUS, ACTING, EVALUATING, REQUESTS)),
    *(ServerTable(name, capacity=100_000, queue=True) for name in (REPORTS, TICKETS)),
]


def version() -> str:
    return f"{importlib.metadata.version('troupe-rl')} (protocol {PROTOCOL})"


def send(client: Client, table: str, message: dict[str, Any], timeout: float = CALL_SECONDS) -> None:
    client.put(table, json.dumps(message).encode(), timeout)


def receive(client: Client, table: str, count: int = 1) -> list[dict[str, Any]]:
    try:
        messages = [json.loads(message) for message in client.get(table, count, timeout=CALL_SECONDS)]
        if not all(isinstance(message, dict) for message in messages):
            raise ValueError("not an object")
    except ValueError as error:
        raise TroupeError(f"the table '{table}' holds a message that Troupe did not write ({error}).") from None
    return messages


class RemoteVariables:
    """A variable source on the server. Its count of inserts tells whether there is anything new to download."""

    def __init__(self, client: Client, table: str, sizes: dict[str, int]) -> None:
        self._client, self._table, self._sizes = client, table, sizes
        self._seen = -1

    def newer_than(self, version: int) -> Snapshot | None:
        table = self._client.tables().get(self._table)
        if table is None or not table.size or table.limiter.inserts.completed == self._seen:
            return None
        messages = self._client.get(self._table)
        if not messages:
            return None
        self._seen, snapshot = table.limiter.inserts.completed, Snapshot.from_bytes(messages[0])
        if (sizes := {name: len(vector) for name, vector in snapshot.vectors.items()}) != self._sizes:
            raise TroupeError(f"the run's parameters have sizes {sizes}, but this actor's networks {self._sizes}.")
        return None if snapshot.version == version else snapshot
