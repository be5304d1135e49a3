"""A host builds, saves and restores a run's tables on its servers. It is the run itself, or `troupe replay`."""

import contextlib
import dataclasses
import secrets
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...runtime.errors import TroupeError
from ...runtime.files import sync
from ...runtime.keys import Key, refuse_wrong_key
from ..table_specs import MAIN
from . import messages
from .client import Client, ServerError, ServerUnreachableError, Tables
from .server import Server
from .server_tables import ServerTable
from .servers import RUN_ID, Servers, label_in, labels

SAVED_FOLDER = "reverb"
NOTHING_SAVED: dict[str, Any] = {"back_end": None}
_SECONDS_TO_REPLY = 600


class OwnServers:
    """Starts `count` servers at once, as children of this run. `root` is a folder that nothing else uses."""

    def __init__(
        self, start: Callable[[], Server], count: int, timeout: float, key: Key | None = None, root: Path | None = None
    ) -> None:
        self.count, self._timeout, self._key, self._id = count, timeout, key, secrets.token_hex(8)
        self._processes = [start() for _ in range(count)]
        self._root = (root or Path(tempfile.mkdtemp(prefix="troupe-"))).absolute()

    def serve(self, tables: Sequence[ServerTable]) -> Servers:
        """Builds a shard of these tables on each server, and connects to them."""
        self.servers = Servers(self._build(tables, [], range(self.count)), self._timeout, self._key)
        return self.servers

    def save(self, folder: Path) -> dict[str, Any]:
        """Has the servers save, and returns the state that `restore` needs."""
        try:
            for shard, name in enumerate(self.servers.each(Client.checkpoint)):
                keep_checkpoint(self._root / str(shard) / name, _saved_folder(folder, shard) / "0")
        finally:
            for entry in self._root.glob("*/*"):  # a failed save leaves its files behind
                shutil.rmtree(entry, ignore_errors=True)
        return {"back_end": "reverb", "shards": self.count}

    def restore(self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: list[int]) -> None:
        """Builds these shards anew, each with its part of what any number of shards has saved."""
        saved_shards = state.get("shards", 1) if state["back_end"] == "reverb" else 0
        for shard in shards:
            if self._processes[shard].death():
                self._processes[shard].restart()
        self._build(tables, [_saved_folder(folder, shard).resolve(True) for shard in range(saved_shards)], shards)
        for shard in shards:
            self.servers.reconnect(shard)

    def losses(self) -> dict[int, str]:
        """Says what has become of each shard that has lost its tables and could be restored."""
        return {shard: death for shard, process in enumerate(self._processes) if (death := process.death())}

    def close(self) -> None:
        for process in self._processes:
            process.close()
        shutil.rmtree(self._root, ignore_errors=True)

    def _build(self, tables: Sequence[ServerTable], saved: list[Path], shards: Sequence[int]) -> list[str]:
        def build(shard: int) -> str:
            all_tables = [*tables, *messages.MESSAGE_TABLES, *labels(self._id, shard, self.count)]
            root = (self._root / str(shard)).resolve()  # the server may be on another host
            return self._processes[shard].serve(all_tables, root, saved, shard, self.count)

        threads = ThreadPoolExecutor(self.count)
        try:
            return list(threads.map(build, shards))
        finally:
            threads.shutdown(wait=False)  # after Ctrl-C, the threads end when the servers do


class RunningServers:
    """Asks `troupe replay` to do what `OwnServers` does. It waits up to `patience` seconds for each to appear.

    `marker` names an empty table. Servers that have it already hold the same tables, and are joined as they are.
    """

    def __init__(
        self, addresses: Sequence[str], timeout: float, key: Key | None, patience: float, marker: str | None = None
    ) -> None:
        self.servers, self.count = Servers(addresses, timeout, key), len(addresses)
        self._patience, self._marker, self._id = patience, marker, secrets.token_hex(8)

    def serve(self, tables: Sequence[ServerTable]) -> Servers:
        held = [self._await_unused(client) for client in self.servers.shards]
        if len({each.birth for each in held}) < self.count:
            raise TroupeError(f"two of {self.servers.address} are the same server. Each shard needs its own.")
        unbuilt = [shard for shard in range(self.count) if self._marker not in held[shard]]
        # If several processes arrive together, the one that builds the first shard gives the run its id.
        self._build(tables, [shard for shard in unbuilt if shard == 0], self.count, self._marker)
        self._id = label_in(self.servers.control.tables(), RUN_ID) or self._id
        self._build(tables, [shard for shard in unbuilt if shard > 0], self.count, self._marker)
        self.servers.check_labels()
        return self.servers

    def save(self, folder: Path) -> dict[str, Any]:
        if messages.REQUESTS not in self.servers.control.tables():
            raise TroupeError(f"the table at {self.servers.address} is another process's. Save it there.")
        try:
            names = self.servers.each(Client.checkpoint)
        except ServerError:
            self._ask({shard: {"keep": ""} for shard in range(self.count)})  # so that it deletes what was written
            raise
        self._ask({shard: {"keep": name} for shard, name in enumerate(names)})
        return {"back_end": "remote", "id": self._id, "shards": self.count}

    def restore(self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: list[int]) -> None:
        if len(shards) == self.count:
            self._id = state.get("id") or secrets.token_hex(8)
        self._build(tables, shards, state.get("shards", 1) if state.get("id") else self.count)

    def losses(self) -> dict[int, str]:
        found = {}
        for shard, client in enumerate(self.servers.shards):
            with contextlib.suppress(ServerUnreachableError):  # it may yet come back, with its tables or without
                if MAIN not in client.tables(messages.CALL_SECONDS):
                    found[shard] = f"at {client.address} has restarted"
        return found

    def close(self) -> None:
        self.servers.close()

    def _await_unused(self, client: Client) -> Tables:
        """Waits for a server, and returns its tables. Refuses one that another run is using."""
        try:
            held = client.tables(timeout=1)
        except ServerUnreachableError:
            refuse_wrong_key(client.address, client.key)
            print(f"Waiting for the Reverb server at {client.address}", file=sys.stderr, flush=True)
            held = client.wait_for(bool, self._patience, "no server answered. Start one there with `troupe replay`.")
        if self._marker in held:
            return held
        if self._marker and MAIN in held:
            raise TroupeError(
                f"the server at {client.address} holds a run's table, or one of another agent, environment or "
                "settings. Build with the same ones as the process that made it, or start a new server."
            )
        if messages.REQUESTS in held and traffic(held):
            time.sleep(2 * messages.HEARTBEAT_SECONDS)
            if traffic(client.tables()) != traffic(held):
                raise TroupeError(f"the server at {client.address} is in use by another run. Each needs its own.")
        return held

    def _build(
        self, tables: Sequence[ServerTable], shards: list[int], saved_shards: int, unless: str | None = None
    ) -> None:
        request: dict[str, Any] = {"build": list(map(dataclasses.asdict, tables)), "unless": unless}
        request |= {"id": self._id, "shards": self.count, "saved_shards": saved_shards}
        self._ask({shard: request | {"shard": shard} for shard in shards})
        for shard in shards:
            self.servers.reconnect(shard)

    def _ask(self, requests: Mapping[int, dict[str, Any]]) -> None:
        """Sends each shard its request, and waits until all are done."""
        ticket, version = secrets.token_hex(8), messages.version()
        for shard, request in requests.items():
            if version not in (client := self.servers.shards[shard]).tables():
                raise TroupeError(f"the server at {client.address} was not started by `troupe replay` {version}.")
            messages.send(client, messages.REQUESTS, request | {"ticket": ticket, "version": version})
        for shard, request in requests.items():
            _await_reply(self.servers.shards[shard], request, ticket)


Host = OwnServers | RunningServers


def _await_reply(client: Client, request: dict[str, Any], ticket: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_REPLY
    while time.monotonic() < deadline:
        try:
            if request.get("unless") in (held := client.tables(messages.CALL_SECONDS if "build" in request else None)):
                return
            replies = messages.receive(client, messages.REPLIES) if held[messages.REPLIES].size else []
        except ServerUnreachableError:
            if "build" not in request:  # a server is away only while it builds
                raise
            replies = []
        for reply in replies:
            if reply.get("ticket") == ticket:  # an earlier learner may have left others
                if reply["error"]:
                    raise ServerError(f"`troupe replay` at {client.address} says: {reply['error']}")
                return
        time.sleep(0.05)
    raise ServerError(f"`troupe replay` at {client.address} has not replied in {_SECONDS_TO_REPLY} s. See its output.")


def traffic(tables: Tables) -> int:
    """Returns a count that keeps rising while a run uses the server."""
    inserts = sum(tables[name].limiter.inserts.completed for name in (MAIN, messages.STATUS) if name in tables)
    return inserts + (tables[MAIN].limiter.samples.completed if MAIN in tables else 0)


def keep_checkpoint(written: Path, destination: Path) -> None:
    """Moves a checkpoint that a server has written, in place of any others in the `destination`'s folder.

    Reverb ignores an error on closing a file, which is when it writes the last block. So each file is read back first.
    """
    for path in (written / f"{name}.tfrecord" for name in ("chunks", "items", "tables")):
        stream = zlib.decompressobj()
        with path.open("rb") as file:
            while block := file.read(65_536):
                stream.decompress(block)
        if not stream.eof:
            raise ServerError(f"the Reverb server could not save: {path.name} is cut short, as on a full disk.")
    destination.parent.mkdir(exist_ok=True)
    older = list(destination.parent.iterdir())
    for path in [*written.iterdir(), written]:
        sync(path)
    shutil.move(written, destination)
    sync(destination.parent)
    for entry in older:
        shutil.rmtree(entry, ignore_errors=True)


def _saved_folder(checkpoint: Path, shard: int) -> Path:
    return checkpoint / (f"{SAVED_FOLDER}-{shard}" if shard else SAVED_FOLDER)
