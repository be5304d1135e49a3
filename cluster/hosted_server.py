"""`troupe replay`: a server that needs no config, because it builds the table that a learner asks for."""

import contextlib
import dataclasses
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ..configs.run import RunConfig
from ..replay.reverb.client import Client, ServerUnreachableError
from ..replay.reverb.server import ITEMS, Server, ServerTable
from ..runtime.errors import TroupeError
from . import control

_SECONDS_TO_WAIT = 600
_SECONDS_FOR_ACTORS_TO_LEAVE = 2


def request_table(run: RunConfig, run_id: str, table: ServerTable, restore: bool) -> Client:
    """The learner's side: wait for the server, and have it serve `table`."""
    client, receipt = Client(str(run.server_address), run.timeout), f"ready-{secrets.token_hex(8)}"
    try:
        try:
            client.tables(timeout=1)
        except ServerUnreachableError:
            print(f"Waiting for `troupe replay` at {client.address}", file=sys.stderr, flush=True)
        # Roles of a distributed run start in any order. A single process expects its server to be there.
        patience = _SECONDS_TO_WAIT if run.actors else run.timeout
        client.wait_for(bool, patience, "no server answered. Start one there with `troupe replay`.")
        if control.REQUESTS not in client.tables():
            raise TroupeError(f"the Reverb server at {client.address} was not started by `troupe replay`.")
        if _is_in_use(client):
            raise TroupeError(f"the server at {client.address} is in use by another run. Each run needs its own.")
        request = {"id": run_id, "table": dataclasses.asdict(table), "restore": restore, "receipt": receipt}
        control.send(client, control.REQUESTS, request | {"version": control.version()})
        client.wait_for(
            lambda tables: receipt in tables or f"refused-{receipt}" in tables,
            _SECONDS_TO_WAIT,
            "it did not build this run's table. See the output of `troupe replay`.",
        )
        if receipt not in client.tables():
            raise TroupeError(f"`troupe replay` at {client.address} is not of this version, {control.version()}.")
    except BaseException:
        client.close()
        raise
    return client


def _traffic(tables: dict[str, Any]) -> int:
    """A count that keeps rising while a run uses the server."""
    items = tables[ITEMS].limiter if ITEMS in tables else None
    return tables[control.STATUS].limiter.inserts.completed + (
        items.inserts.completed + items.samples.completed if items else 0
    )


def _is_in_use(client: Client) -> bool:
    before = _traffic(client.tables())
    time.sleep(1.0 if before else 0.0)
    return _traffic(client.tables()) != before


def host_server(port: int, is_open: bool, out: str | None, wait: float) -> None:
    """Serve until a distributed run ends, or until no run has used the server for `wait` seconds."""
    with contextlib.ExitStack() as closing:
        scratch = Path(closing.enter_context(tempfile.TemporaryDirectory()))
        if out:
            Path(out).mkdir(parents=True, exist_ok=True)
        server = closing.enter_context(contextlib.closing(Server(port, is_open)))
        client = closing.enter_context(
            contextlib.closing(Client(server.serve(control.CONTROL_TABLES, scratch / "idle"), 20))
        )
        print(
            f"Reverb is listening on {'every interface, port ' if is_open else '127.0.0.1:'}{server.port}", flush=True
        )
        status: dict[str, Any] = {}
        heard_at, traffic = time.monotonic(), 0
        while not status.get("is_last"):
            time.sleep(2 * control.TICK_SECONDS)
            server.check()
            with contextlib.suppress(ServerUnreachableError):
                tables = client.tables()
                if not status and _traffic(tables) != traffic:
                    heard_at, traffic = time.monotonic(), _traffic(tables)
                if tables[control.REQUESTS].size:
                    _serve_request(server, control.receive(client, control.REQUESTS)[0], Path(out or scratch), scratch)
                    client.reconnect()
                    status, heard_at = {}, time.monotonic()
                elif tables[control.STATUS].size and (latest := control.receive(client, control.STATUS)[0]) != status:
                    status, heard_at = latest, time.monotonic()
            if not status and time.monotonic() - heard_at > wait:
                raise TroupeError(f"no run has used this server for {wait:g} s (--wait).")
            if status and time.monotonic() - heard_at > status["timeout"]:
                raise TroupeError(f"the learner has been silent for {status['timeout']:g} s, so it has probably died.")
        time.sleep(_SECONDS_FOR_ACTORS_TO_LEAVE)
        if status["state"] == "failed":
            raise TroupeError(f"the learner failed: {status['cause']}")
        print(f"The run has {status['state']}.")


def _serve_request(server: Server, request: dict[str, Any], folder: Path, scratch: Path) -> None:
    receipt = str(request.get("receipt"))
    if request.get("version") != control.version() or not str(request.get("id")).isalnum():
        print(f"warning: refused a learner of version {request.get('version')}.", file=sys.stderr, flush=True)
        server.serve([*control.CONTROL_TABLES, ServerTable(f"refused-{receipt}", 1)], scratch / "idle")
        return
    root = folder / f"replay-{request['id']}"  # Reverb empties its root at every save, so each run has its own
    if not request["restore"]:
        shutil.rmtree(root, ignore_errors=True)
    server.serve([ServerTable(**request["table"]), *control.CONTROL_TABLES, ServerTable(receipt, 1)], root)
