"""`troupe replay`: a server that needs no config, because it builds the tables that a learner asks for."""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import Client, ServerUnreachableError
from ..replay.reverb.marks import marks
from ..replay.reverb.running_servers import traffic
from ..replay.reverb.server import Server, Share, server_starter
from ..replay.reverb.server_tables import ServerTable
from ..runtime.clocks import AwakeClock
from ..runtime.errors import TroupeError, warn
from ..runtime.interrupts import Interrupted, Interrupts
from ..runtime.keys import Key
from . import control
from .hosted_checkpoints import HostedCheckpoints

_SECONDS_FOR_ACTORS_TO_LEAVE = 2
_SECONDS_FOR_A_LEARNER_TO_STOP = 10
_QUEUES = [ServerTable(name, 100, queue=True) for name in (messages.REQUESTS, messages.VERDICTS)]
_OWN_TABLES = [*messages.MESSAGE_TABLES, *control.CONTROL_TABLES, *_QUEUES]


def host_server(port: int, is_open: bool, key_file: str | None, out: str | None, wait: float) -> None:
    """Serve until a distributed run ends, or until no run has used the server for `wait` seconds."""
    with contextlib.ExitStack() as closing:
        scratch = Path(closing.enter_context(tempfile.TemporaryDirectory()))
        if out:
            Path(out).mkdir(parents=True, exist_ok=True)
        key = Key.read(key_file)
        server = closing.enter_context(contextlib.closing(server_starter(is_open, key, port)()))
        client = closing.enter_context(contextlib.closing(Client(server.serve(_OWN_TABLES, scratch / "idle"), 20, key)))
        where = "every interface, port " if is_open or key else "127.0.0.1:"
        print(f"Reverb is listening on {where}{server.port}{', for holders of the key' if key else ''}", flush=True)
        host = closing.enter_context(contextlib.closing(_Host(server, client, Path(out or scratch), scratch, wait)))
        with Interrupts() as interrupts, interrupts.patient():
            status = host.serve_a_run(interrupts)
            time.sleep(_SECONDS_FOR_ACTORS_TO_LEAVE + status["tick"])
        if status["state"] == "failed":
            raise TroupeError(f"the learner failed: {status['cause']}")
        print(f"The run has {status['state']}.")


class _Host:
    def __init__(self, server: Server, client: Client, folder: Path, scratch: Path, wait: float) -> None:
        self._server, self._client, self._folder, self._scratch, self._wait = server, client, folder, scratch, wait
        self._clock = AwakeClock(messages.CALL_SECONDS)
        self._status: dict[str, Any] = {}
        self._heard_at, self._traffic = self._clock.now(), 0
        self._checkpoints: HostedCheckpoints | None = None

    def serve_a_run(self, interrupts: Interrupts) -> dict[str, Any]:
        """Return the run's last status. A signal, which a scheduler sends the learner too, waits for its save."""
        unsignalled_at = self._clock.now()
        while not self._status.get("is_last"):
            time.sleep(2 * control.TICK_SECONDS)
            if death := self._server.death():
                self._restart(death)
            with contextlib.suppress(ServerUnreachableError):  # it is rebuilding its tables, or has just died
                self._listen()
            now = self._clock.now()
            if not interrupts.received:
                unsignalled_at = now
            elif self._status.get("state", "running") == "running":
                is_in_use = now - self._heard_at < _SECONDS_FOR_A_LEARNER_TO_STOP and self._traffic
                if not is_in_use or now - unsignalled_at > _SECONDS_FOR_A_LEARNER_TO_STOP:
                    raise Interrupted(interrupts.received)
            if not self._status and now - self._heard_at > self._wait:
                raise TroupeError(f"no run has used this server for {self._wait:g} s (--wait).")
            if self._status and now - self._heard_at > (limit := self._status["timeout"]):
                raise TroupeError(f"the learner has been silent for {limit:g} s, so it has probably died.")
        return self._status

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()

    def _restart(self, death: str) -> None:
        """With no run's tables. Its learner sees that, and asks for them again."""
        warn(f"the Reverb server {death}, and is restarted.")
        self._server.restart()
        self._server.serve(_OWN_TABLES, self._scratch / "idle")
        self._client.reconnect()
        self._heard_at = self._clock.now()

    def _listen(self) -> None:
        client = self._client
        tables = client.tables()
        if traffic(tables) != self._traffic:
            self._traffic = traffic(tables)
            self._heard_at = self._heard_at if self._status else self._clock.now()
        if tables[messages.REQUESTS].size:
            for request in messages.receive(client, messages.REQUESTS):
                self._answer(request, tables)
        elif tables[messages.STATUS].size:
            for status in messages.receive(client, messages.STATUS):
                if status != self._status:
                    self._status, self._heard_at = status, self._clock.now()

    def _answer(self, request: dict[str, Any], held: dict[str, Any]) -> None:
        if request.get("tidy"):
            if self._checkpoints:
                self._checkpoints.tidy()
            return
        if "check" in request:
            self._keep_saved(request["check"])
            return
        if request.get("unless") in held:
            return
        receipt, id = str(request.get("receipt")), str(request.get("id"))
        cause: str | None = f"it is of version {messages.version()}, and the learner of {request.get('version')}."
        if request.get("version") == messages.version() and id.isalnum():
            cause = self._build(request, id, receipt)
        if cause:
            self._refuse(receipt, cause)
        self._client.reconnect()
        self._status, self._heard_at = {}, self._clock.now()
        if not cause:  # the server has answered for a moment already, but was still clearing a checkpoint's messages
            self._client.put(receipt, b"built")

    def _keep_saved(self, name: Any) -> None:
        damage = self._checkpoints.keep(name) if self._checkpoints else "its checkpoint has gone"
        messages.send(self._client, messages.VERDICTS, {"checked": name, "damage": damage})
        self._heard_at = self._clock.now()

    def _build(self, request: dict[str, Any], id: str, receipt: str) -> str | None:
        """Build the tables, or say why that fails or would lose replay that has been saved."""
        shard, shards, saved_shards = (int(request[name]) for name in ("shard", "shards", "saved_shards"))
        saved = [HostedCheckpoints(self._folder, id, each, saved_shards) for each in range(saved_shards)]
        here = [each for each, checkpoints in enumerate(saved) if checkpoints.newest()]
        if here and saved_shards == shards and shard not in here:
            return f"it has saved shard {here[0]}, but was given as {shard}. Give the addresses in their earlier order."
        if here and saved_shards != shards and len(here) < saved_shards:
            return f"it has saved only {len(here)} of the run's {saved_shards} shards. Copy the rest into its --out."
        sources = [each.kept for each in saved if saved_shards != shards]
        self.close()
        self._checkpoints = HostedCheckpoints(self._folder, id, shard, shards)
        tables = [ServerTable(**table) for table in request["tables"]]
        tables += [*_OWN_TABLES, ServerTable(receipt, 1, queue=True), *marks(id, shard, shards)]
        try:
            self._checkpoints.prepare(restores=not sources)
            self._server.serve(tables, self._checkpoints.working, Share(sources, shard, shards))
        except (OSError, TroupeError) as error:  # the learner must hear of it, or it would wait for the tables
            self._server.restart()
            return str(error)
        return None

    def _refuse(self, receipt: str, cause: str) -> None:
        warn(f"refused a learner: {cause}")
        refusal = [ServerTable(f"refused-{receipt}", 1), ServerTable(messages.REFUSAL + cause, 1)]
        self._server.serve([*_OWN_TABLES, *refusal], self._scratch / "idle")
