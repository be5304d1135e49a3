"""Small tables through which processes tell each other things, so that actors need no other service.

Messages are JSON, but for parameters. Nothing that arrives is ever unpickled.
"""

import importlib.metadata
import json
from typing import Any

from ...runtime.errors import TroupeError
from .client import Client
from .server_tables import ServerTable

PROTOCOL = 5
CALL_SECONDS = 3.0  # a message that takes longer is given up, and the connection made anew
LONGEST_SECONDS_BETWEEN_BEATS = 0.5  # of a learner, on any of its servers

PARAMETERS = "acting"  # the latest snapshot for actors
STATUS = "status"  # a distributed learner's heartbeat, step count, and how its run ended
REQUESTS = "requests"  # to `troupe replay`
VERDICTS = "verdicts"  # from it, on what its server has saved
REFUSAL = "because "  # starts the name of an empty table, which says why a request was refused

# Every server that Troupe starts has these, and each keeps its latest message.
MESSAGE_TABLES = [ServerTable(name, capacity=1) for name in (PARAMETERS, STATUS)]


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
