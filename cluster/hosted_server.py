"""`troupe replay` runs a server that needs no config, because it builds the tables that a learner asks for."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import Client, ServerUnreachableError
from ..replay.reverb.hosts import keep_checkpoint, traffic
from ..replay.reverb.server import Server, server_starter
from ..replay.reverb.server_tables import ServerTable
from ..replay.reverb.servers import labels
from ..runtime.clocks import AwakeClock
from ..runtime.errors import TroupeError, warn
from ..runtime.interrupts import Interrupted, Interrupts
from ..runtime.keys import Key

_SECONDS_FOR_ACTORS_TO_LEAVE = 2
_SECONDS_FOR_A_LEARNER_TO_STOP = 10
_QUEUES = [ServerTable(name, 100, queue=True) for name in (messages.REQUESTS, messages.REPLIES)]
_OWN_TABLES = [*messages.MESSAGE_TABLES, *_QUEUES, ServerTable(messages.version())]


def host_server(port: int, is_open: bool, key_file: str | None, out: str | None, wait: float) -> None:
    """Serves until a distributed run ends, or until no run has used the server for `wait` seconds."""
    key = Key.read(key_file)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(server_starter(is_open, key, port)()) as server:
        (folder := Path(out or scratch).absolute()).mkdir(parents=True, exist_ok=True)
        with contextlib.closing(_Host(server, key, folder, Path(scratch, "idle"))) as host:
            where = "every interface, port " if is_open or key else "127.0.0.1:"
            print(f"Reverb is listening on {where}{server.port}{', for holders of the key' if key else ''}", flush=True)
            with Interrupts() as interrupts, interrupts.patient():
                status = host.serve_a_run(interrupts, wait)
                time.sleep(_SECONDS_FOR_ACTORS_TO_LEAVE + status["tick"])
    if status["state"] == "failed":
        raise TroupeError(f"the learner failed: {status['cause']}")
    print(f"The run has {status['state']}.")


class _Host:
    """Answers the requests of `RunningServers`, and keeps each run's latest checkpoint under `folder`.

    When Reverb saves, it deletes the checkpoint before, even if the new one is cut short. So it writes in a root of
    its own, and a checkpoint replaces the kept one only once it is known to be whole.
    """

    def __init__(self, server: Server, key: Key | None, folder: Path, idle_root: Path) -> None:
        self._server, self._folder, self._idle_root = server, folder, idle_root
        self._kept = self._root = idle_root.with_name("no-run")  # until a run's tables are built
        self._client = Client(server.serve(_OWN_TABLES, idle_root), 20, key)
        self._clock = AwakeClock(messages.CALL_SECONDS)
        self._status: dict[str, Any] = {}
        self._heard_at, self._traffic = 0.0, 0

    def serve_a_run(self, interrupts: Interrupts, wait: float) -> dict[str, Any]:
        """Returns the run's last status. A scheduler signals the learner too, so a signal waits for its save."""
        unsignalled_at = 0.0
        while not self._status.get("is_last"):
            time.sleep(2 * messages.TICK_SECONDS)
            if death := self._server.death():  # its learner will see that the tables have gone, and ask for them again
                warn(f"the Reverb server {death}, and is restarted.")
                self._restart()
            with contextlib.suppress(ServerUnreachableError):  # it has just died, which the next pass finds
                self._listen()
            silence = (now := self._clock.now()) - self._heard_at
            if not interrupts.received:
                unsignalled_at = now
            elif self._status.get("state", "running") == "running" and not (
                self._traffic and max(silence, now - unsignalled_at) < _SECONDS_FOR_A_LEARNER_TO_STOP
            ):
                raise Interrupted(interrupts.received)
            if not self._status and silence > wait:
                raise TroupeError(f"no run has used this server for {wait:g} s (--wait).")
            if self._status and silence > (limit := self._status["timeout"]):
                raise TroupeError(f"the learner has been silent for {limit:g} s, so it has probably died.")
        return self._status

    def close(self) -> None:
        self._client.close()
        shutil.rmtree(self._root, ignore_errors=True)

    def _restart(self) -> None:
        self._server.restart()
        self._server.serve(_OWN_TABLES, self._idle_root)
        self._client.reconnect()
        self._heard_at = self._clock.now()

    def _listen(self) -> None:
        tables = self._client.tables()
        if traffic(tables) != self._traffic and not self._status:  # a run in one process sends no heartbeat
            self._heard_at = self._clock.now()
        self._traffic = traffic(tables)
        if tables[messages.REQUESTS].size:
            for request in messages.receive(self._client, messages.REQUESTS):
                if request.get("unless") not in tables:
                    self._answer(request)
        elif tables[messages.STATUS].size:
            for status in messages.receive(self._client, messages.STATUS):
                if status != self._status:
                    self._status, self._heard_at = status, self._clock.now()

    def _answer(self, request: dict[str, Any]) -> None:
        reply = {"ticket": request.get("ticket"), "error": None}
        try:
            if (theirs := request.get("version")) != messages.version():
                raise TroupeError(f"it is of version {messages.version()}, and the learner of {theirs}.")
            self._build(request) if "build" in request else self._keep(request["keep"])
        except (OSError, TroupeError) as error:
            warn(f"a learner's request has failed: {error}")
            reply["error"] = str(error)
        messages.send(self._client, messages.REPLIES, reply)
        self._heard_at = self._clock.now()

    def _build(self, request: dict[str, Any]) -> None:
        """Builds a run's tables, unless that would lose replay that has been saved."""
        if not (run_id := str(request["id"])).isalnum():
            raise TroupeError("the run's id is not one that Troupe has made.")
        shard, shards, saved_shards = (int(request[name]) for name in ("shard", "shards", "saved_shards"))
        saved = [self._folder_of(run_id, each, saved_shards) for each in range(saved_shards)]
        here = [each for each, folder in enumerate(saved) if any(folder.glob("*/DONE"))]
        if here and saved_shards == shards and shard not in here:
            cure = "Give the addresses in their earlier order."
            raise TroupeError(f"it has saved shard {here[0]}, but was given as {shard}. {cure}")
        if here and saved_shards != shards and len(here) < saved_shards:
            cure = "Copy the rest into its --out."
            raise TroupeError(f"it has saved only {len(here)} of the run's {saved_shards} shards. {cure}")
        shutil.rmtree(self._root, ignore_errors=True)
        self._kept, self._status = self._folder_of(run_id, shard, shards), {}
        self._root = self._kept.with_name(f".{self._kept.name}")
        tables = [*(ServerTable(**table) for table in request["build"]), *_OWN_TABLES, *labels(run_id, shard, shards)]
        try:
            self._server.serve(tables, self._root, saved, shard, shards)
        except TroupeError:
            self._restart()
            raise
        self._client.reconnect()

    def _keep(self, name: str) -> None:
        """Keeps what the server has just saved, and empties its root. Without a name, the save failed."""
        try:
            if name in [entry.name for entry in self._root.glob("*")]:
                keep_checkpoint(self._root / name, self._kept / name)
            elif name:
                raise TroupeError("the Reverb server could not save: its checkpoint has gone.")
        finally:
            for entry in self._root.glob("*"):
                shutil.rmtree(entry, ignore_errors=True)

    def _folder_of(self, run_id: str, shard: int, shards: int) -> Path:
        return self._folder / (f"replay-{run_id}" + (f"-{shard}-of-{shards}" if shards > 1 else ""))
