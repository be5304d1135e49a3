"""Where a Reverb table lives: on a server that this process starts, or on one that is already running."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ...runtime.errors import TroupeError
from ..table_specs import MAIN
from . import messages
from .client import Client, ServerError, ServerUnreachableError
from .server import Server, ServerTable

SAVED_FOLDER = "reverb"
ID_PREFIX = "id-"  # `troupe replay` names an empty table for the folder that it saves in
_SECONDS_TO_BUILD = 600


class Host(Protocol):
    client: Client  # the latest that `serve` or `restore` gave

    def serve(self, tables: Sequence[ServerTable]) -> Client:
        """A connection to these tables."""

    def save(self, client: Client, folder: Path) -> dict[str, Any]:
        """Have the server save, into `folder` if it can, and return what `restore` needs."""

    def restore(self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path) -> Client: ...

    def check(self) -> None:
        """Raise if the server is known to have ended."""

    def close(self) -> None: ...


class OwnServer:
    """Its process starts at once. `root` is a folder that nothing else uses, since Reverb empties it at every save."""

    def __init__(
        self, timeout: float, is_open: bool, root: Path | None = None, more_tables: Sequence[ServerTable] = ()
    ) -> None:
        self._server = Server(is_open=is_open)
        self._timeout, self._root = timeout, (root or Path(tempfile.mkdtemp(prefix="troupe-"))).absolute()
        self._more_tables = [*messages.MESSAGE_TABLES, *more_tables]

    def serve(self, tables: Sequence[ServerTable]) -> Client:
        return self.restore(tables, {"back_end": None}, self._root)

    def save(self, client: Client, folder: Path) -> dict[str, Any]:
        try:
            name = Path(client.checkpoint()).name
            (folder / SAVED_FOLDER).mkdir()
            # Reverb keeps the entry of its root whose name sorts last, which must be the next one it saves.
            shutil.move(self._root / name, folder / SAVED_FOLDER / "0")
        finally:
            for entry in self._root.iterdir():  # what a failed save has left
                shutil.rmtree(entry, ignore_errors=True)
        return {"back_end": "reverb"}

    def restore(self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path) -> Client:
        shutil.rmtree(self._root, ignore_errors=True)
        if state["back_end"] == "reverb":
            shutil.copytree(folder / SAVED_FOLDER, self._root, copy_function=link_or_copy)
        self.client = Client(self._server.serve([*tables, *self._more_tables], self._root), self._timeout)
        return self.client

    def check(self) -> None:
        self._server.check()

    def close(self) -> None:
        self._server.close()
        shutil.rmtree(self._root, ignore_errors=True)


class RunningServer:
    """`troupe replay`, which builds the tables that it is asked for, or another process's own server.

    With a `marker`, the name of an empty table, it joins a server that has that table already.
    """

    def __init__(self, address: str, timeout: float, patience: float, marker: str | None = None) -> None:
        self._address, self._timeout, self._patience, self._marker = address, timeout, patience, marker

    def serve(self, tables: Sequence[ServerTable]) -> Client:
        with contextlib.closing(Client(self._address, self._timeout)) as client:
            try:
                client.tables(timeout=1)
            except ServerUnreachableError:
                print(f"Waiting for the Reverb server at {client.address}", file=sys.stderr, flush=True)
            client.wait_for(bool, self._patience, "no server answered. Start one there with `troupe replay`.")
            held = client.tables()
            if self._marker not in held:
                if self._marker and MAIN in held:
                    raise TroupeError(
                        f"the server at {client.address} holds a run's table, or one of another agent, environment or "
                        "settings. Build with the same ones as the process that made it, or start a new server."
                    )
                if messages.REQUESTS in held and _is_in_use(client):
                    raise TroupeError(f"the server at {client.address} is in use by another run. Each needs its own.")
                self._request(client, tables, secrets.token_hex(8), unless=self._marker)
        self.client = Client(self._address, self._timeout)
        return self.client

    def save(self, client: Client, folder: Path) -> dict[str, Any]:
        ids = [name.removeprefix(ID_PREFIX) for name in client.tables() if name.startswith(ID_PREFIX)]
        if not ids:
            raise TroupeError(f"the table at {self._address} is another process's. Save it there.")
        try:
            client.checkpoint()
        except ServerError:
            messages.send(client, messages.REQUESTS, {"tidy": ids[0]})
            raise
        return {"back_end": "remote", "id": ids[0]}

    def restore(self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path) -> Client:
        with contextlib.closing(Client(self._address, self._timeout)) as client:
            self._request(client, tables, state.get("id") or secrets.token_hex(8))
        self.client = Client(self._address, self._timeout)
        return self.client

    def check(self) -> None:
        """Only a call can tell."""

    def close(self) -> None:
        """The server is not ours to stop."""

    def _request(self, client: Client, tables: Sequence[ServerTable], id: str, unless: str | None = None) -> None:
        if messages.REQUESTS not in client.tables():
            raise TroupeError(f"the Reverb server at {client.address} was not started by `troupe replay`.")
        receipt = f"ready-{secrets.token_hex(8)}"
        request = {"id": id, "tables": list(map(dataclasses.asdict, tables)), "receipt": receipt, "unless": unless}
        messages.send(client, messages.REQUESTS, request | {"version": messages.version()})
        held = client.wait_for(
            lambda held: held.keys() & {receipt, f"refused-{receipt}", unless},
            _SECONDS_TO_BUILD,
            "it did not build this run's table. See the output of `troupe replay`.",
        )
        if f"refused-{receipt}" in held:
            raise TroupeError(f"`troupe replay` at {client.address} is not of this version, {messages.version()}.")


def traffic(tables: dict[str, Any]) -> int:
    """A count that keeps rising while a run uses the server."""
    limiters = [tables[name].limiter for name in (MAIN, messages.STATUS) if name in tables]
    samples = tables[MAIN].limiter.samples.completed if MAIN in tables else 0
    return samples + sum(limiter.inserts.completed for limiter in limiters)


def _is_in_use(client: Client) -> bool:
    before = traffic(client.tables())
    time.sleep(1.0 if before else 0.0)
    return traffic(client.tables()) != before


def link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)
