"""Servers that are already running: `troupe replay`, which builds the tables that it is asked for, or a table's own."""

import dataclasses
import secrets
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...runtime.errors import TroupeError
from ...runtime.keys import Key, refuse_wrong_key
from ..table_specs import MAIN
from . import messages
from .client import Client, ServerError, ServerUnreachableError, Tables
from .marks import check_shards, id_of
from .server_tables import ServerTable
from .servers import Servers

_SECONDS_TO_BUILD = 600


class RunningServers:
    """With a `marker`, the name of an empty table, it joins servers that have that table already."""

    def __init__(
        self, addresses: Sequence[str], timeout: float, key: Key | None, patience: float, marker: str | None = None
    ) -> None:
        self._addresses, self._timeout, self._key = addresses, timeout, key
        self._patience, self._marker, self.count = patience, marker, len(addresses)
        self._id = secrets.token_hex(8)

    def serve(self, tables: Sequence[ServerTable]) -> Servers:
        self.servers = Servers(self._addresses, self._timeout, self._key)
        try:
            held = [self._await(client) for client in self.servers.shards]
            if len({each.birth for each in held}) < self.count:
                raise TroupeError(f"two of {self.servers.address} are the same server. Each shard needs its own.")
            for client, each in zip(self.servers.shards, held, strict=True):
                self._refuse_if_taken(client, each)
            # Of processes that arrive together, the one that is first at the first server names the run.
            self._build(tables, [0] if self._marker not in held[0] else [], self._marker)
            self._id = id_of(self.servers.control.tables()) or self._id
            self._build(tables, [each for each in range(1, self.count) if self._marker not in held[each]], self._marker)
            check_shards(self._addresses, self.servers.each(Client.tables))
        except BaseException:
            self.servers.close()
            raise
        return self.servers

    def save(self, folder: Path) -> dict[str, Any]:
        if messages.REQUESTS not in self.servers.control.tables():
            raise TroupeError(f"the table at {self.servers.address} is another process's. Save it there.")
        try:
            self.servers.each(_save_whole)
        except ServerError:
            self.servers.each(lambda client: messages.send(client, messages.REQUESTS, {"tidy": True}))
            raise
        return {"back_end": "remote", "id": self._id, "shards": self.count}

    def restore(
        self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: Sequence[int]
    ) -> None:
        if len(shards) == self.count:
            self._id = state.get("id") or secrets.token_hex(8)
        self._build(tables, shards, saved_shards=state.get("shards", 1) if state.get("id") else 0)

    def losses(self) -> dict[int, str]:
        found = {}
        for shard, client in enumerate(self.servers.shards):
            try:
                if MAIN not in client.tables(messages.CALL_SECONDS):
                    found[shard] = f"at {client.address} has restarted"
            except ServerUnreachableError:  # it may yet come back, with its tables or without
                continue
        return found

    def close(self) -> None:
        """The servers are not ours to stop."""

    def _await(self, client: Client) -> Tables:
        try:
            return client.tables(timeout=1)
        except ServerUnreachableError:
            refuse_wrong_key(client.address, client.key)
        print(f"Waiting for the Reverb server at {client.address}", file=sys.stderr, flush=True)
        return client.wait_for(bool, self._patience, "no server answered. Start one there with `troupe replay`.")

    def _refuse_if_taken(self, client: Client, held: Tables) -> None:
        if self._marker in held:
            return
        if self._marker and MAIN in held:
            raise TroupeError(
                f"the server at {client.address} holds a run's table, or one of another agent, environment or "
                "settings. Build with the same ones as the process that made it, or start a new server."
            )
        if messages.REQUESTS in held and traffic(held):
            time.sleep(messages.LONGEST_SECONDS_BETWEEN_BEATS * 2)
            if traffic(client.tables()) != traffic(held):
                raise TroupeError(f"the server at {client.address} is in use by another run. Each needs its own.")

    def _build(
        self, tables: Sequence[ServerTable], shards: Sequence[int], unless: str | None = None, saved_shards: int = 0
    ) -> None:
        receipt = f"ready-{secrets.token_hex(8)}"
        request: dict[str, Any] = {"id": self._id, "tables": list(map(dataclasses.asdict, tables)), "receipt": receipt}
        request |= {"unless": unless, "version": messages.version(), "shards": self.count}
        for shard in shards:
            client = self.servers.shards[shard]
            if messages.REQUESTS not in client.tables():
                raise TroupeError(f"the Reverb server at {client.address} was not started by `troupe replay`.")
            messages.send(client, messages.REQUESTS, request | {"shard": shard, "saved_shards": saved_shards})
        for shard in shards:
            client = self.servers.shards[shard]
            held = client.wait_for(
                lambda held: held.keys() & {f"refused-{receipt}", unless} or (receipt in held and held[receipt].size),
                _SECONDS_TO_BUILD,
                "it did not build this run's table. See the output of `troupe replay`.",
            )
            if f"refused-{receipt}" in held:
                causes = [name.removeprefix(messages.REFUSAL) for name in held if name.startswith(messages.REFUSAL)]
                cause = causes[0] if causes else f"it is not of this version, {messages.version()}."
                raise TroupeError(f"`troupe replay` at {client.address} has refused the run: {cause}")
            if receipt in held:  # taken out, since a later server would not know its table from a checkpoint
                client.get(receipt)
            self.servers.reconnect(shard)


def _save_whole(client: Client) -> None:
    """Only `troupe replay` can see the files."""
    name = Path(client.checkpoint()).name
    messages.send(client, messages.REQUESTS, {"check": name})
    deadline = time.monotonic() + _SECONDS_TO_BUILD
    while time.monotonic() < deadline:
        for verdict in messages.receive(client, messages.VERDICTS, wait=1.0):
            if verdict["checked"] != name:  # an earlier learner has left it
                continue
            if verdict["damage"]:
                raise ServerError(f"the Reverb server could not save: {verdict['damage']}.")
            return
    raise ServerError(f"`troupe replay` at {client.address} did not check what its server saved.")


def traffic(tables: Tables) -> int:
    """A count that keeps rising while a run uses the server."""
    limiters = [tables[name].limiter for name in (MAIN, messages.STATUS) if name in tables]
    samples = tables[MAIN].limiter.samples.completed if MAIN in tables else 0
    return samples + sum(limiter.inserts.completed for limiter in limiters)
