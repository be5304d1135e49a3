"""A thread of the learner that sends a heartbeat to every server, and gathers the other roles' reports."""

import collections
import dataclasses
import queue
import secrets
import threading
from collections.abc import Callable
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import ServerUnreachableError, TableLostError
from ..replay.reverb.servers import Servers
from ..replay.table_specs import MAIN
from ..runtime.clocks import AwakeClock
from ..runtime.errors import TroupeError
from . import control
from .control import EVALUATOR


@dataclasses.dataclass
class Member:
    """One process, as of its latest report. Its counts are totals, so a lost report loses none of them."""

    slot: str
    env_steps: int
    seconds: float
    waited: float
    spent: dict[str, float]  # seconds by kind of work
    is_rolling_out: bool
    has_left: bool
    heard_at: float
    worked_at: float  # when its steps last rose


class Coordinator:
    """`shards` is what each server last said of the main table, and `actors_steps` the steps of all actors."""

    def __init__(self, servers: Servers, actors: int, status: Callable[[], dict[str, Any]]) -> None:
        self._servers, self._expected_actors, self._status = servers, actors, status
        self._clients = [servers.control, *(client.another() for client in servers.shards[1:])]
        self.clock = AwakeClock(messages.CALL_SECONDS)
        self._id, self._beats = secrets.token_hex(8), 0
        self._by_slot: dict[str, dict[str, Member]] = collections.defaultdict(dict)
        self.events: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
        self.shards = [client.table(MAIN) for client in self._clients]
        self.actors_steps = self.requests_waiting = 0
        self.tick = control.tick_for(actors, servers.timeout)
        self._answered_at = [0.0] * len(servers)
        self._silent: set[int] = set()
        self._failure: TroupeError | None = None
        self._ending: dict[str, str] = {"state": "running"}
        self._closed = threading.Event()
        self._beat(0)
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    @property
    def misses_a_server(self) -> bool:
        return bool(self._silent)

    def check(self) -> None:
        if self._failure:
            raise self._failure
        for shard in self._silent.copy():
            if self.clock.now() - self._answered_at[shard] > self._servers.timeout:
                raise self._clients[shard].unreachable(f"for {self._servers.timeout:g} s, so it has probably died")

    def expect_servers_again(self) -> None:
        self._answered_at = [self.clock.now()] * len(self._servers)

    def members(self, evaluator: bool | None = None) -> list[Member]:
        slots = [slot for slot in list(self._by_slot) if evaluator in (None, slot == EVALUATOR)]
        return [member for slot in slots for member in self.in_slot(slot)]

    def in_slot(self, slot: str) -> list[Member]:
        return list(self._by_slot.get(slot, {}).values())

    def present(self, within: float, evaluator: bool | None = None) -> list[Member]:
        now = self.clock.now()
        return [each for each in self.members(evaluator) if not each.has_left and now - each.heard_at < within]

    def announce(self, state: str, cause: str = "") -> None:
        """Tell every role that the run is over. Only the first announcement counts."""
        if self._ending["state"] == "running":
            self._ending = {"state": state, "cause": cause}

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=messages.CALL_SECONDS * len(self._clients))
        for client in self._clients[1:]:
            client.close()

    def _beat(self, shard: int) -> None:
        self._beats += 1
        own = {"id": self._id, "beat": self._beats, "timeout": self._servers.timeout, "tick": self.tick}
        status = self._status() | own | {"is_last": self._closed.is_set()} | self._ending
        messages.send(self._clients[shard], messages.STATUS, status)

    def _keep_in_touch(self) -> None:
        all_visited_at, is_last = 0.0, False
        while not is_last:
            is_last = self._closed.wait(control.TICK_SECONDS)
            self._visit(0)
            if is_last or self.clock.now() - all_visited_at > messages.LONGEST_SECONDS_BETWEEN_BEATS:
                all_visited_at, timeout = self.clock.now(), self._servers.timeout
                self.tick = control.tick_for(max(self._expected_actors, len(self.present(timeout))), timeout)
                for shard in range(1, len(self._clients)):
                    self._visit(shard)

    def _visit(self, shard: int) -> None:
        client = self._clients[shard]
        try:
            self._beat(shard)
            tables = client.tables(messages.CALL_SECONDS)
            if MAIN not in tables:
                raise client.table_lost()
            self.shards[shard] = tables[MAIN]
            if not shard:
                self.requests_waiting = tables[control.ROLLOUT_REQUESTS].size
                self._gather(tables[control.REPORTS].size)
            self._answered_at[shard] = self.clock.now()
            self._silent.discard(shard)
        except ServerUnreachableError as error:
            self._silent.add(shard)
            if not isinstance(error, TableLostError) and not self._closed.is_set():
                self._servers.reconnect(shard)
                if shard:
                    client.reconnect()
        except Exception as error:
            cause = str(error) if isinstance(error, TroupeError) else f"a report is malformed: {error!r}"
            self._failure = self._failure or TroupeError(cause)

    def _gather(self, waiting: int) -> None:
        for report in messages.receive(self._clients[0], control.REPORTS, waiting) if waiting else []:
            name, events, slot = report.pop("name"), report.pop("events"), report["slot"]
            for event in events:
                self.events.put((slot, event))
            now, before = self.clock.now(), self._by_slot[slot].get(name)
            steps = report["env_steps"] - (before.env_steps if before else 0)
            worked_at = before.worked_at if before and not steps else now
            self._by_slot[slot][name] = Member(**report, heard_at=now, worked_at=worked_at)
            self.actors_steps += 0 if slot == EVALUATOR else steps
