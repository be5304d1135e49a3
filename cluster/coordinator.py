"""The learner's link to the other roles. Its thread sends a heartbeat to every server, and gathers the reports."""

import dataclasses
import queue
import secrets
import threading
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import ServerUnreachableError, TableLostError
from ..replay.reverb.servers import Servers
from ..replay.table_specs import MAIN
from ..runtime.clocks import AwakeClock
from ..runtime.errors import TroupeError

_REPORTS_PER_SECOND = 40  # from all roles together
_SECONDS_UNTIL_A_REQUEST_IS_LOST = 1.5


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
    """Every heartbeat carries `status`, which the learner keeps up to date.

    `shards` is what each server last said of the main table, and `latest` is the latest report from each slot.
    """

    def __init__(self, servers: Servers, actors: int, status: dict[str, Any]) -> None:
        self._servers, self._expected_actors = servers, actors
        self._clients = [servers.control, *(client.another() for client in servers.shards[1:])]
        self.clock = AwakeClock(messages.CALL_SECONDS)
        self.status: dict[str, Any] = status | {"id": secrets.token_hex(8), "timeout": servers.timeout}
        self.status["state"] = "running"
        self._members: dict[str, Member] = {}
        self.latest: dict[str, Member] = {}
        self.events = queue.SimpleQueue[tuple[str, dict[str, Any]]]()
        self.shards = [client.table(MAIN) for client in self._clients]
        self.actors_steps, self._requests_waiting, self.tick = 0, 0, self._seconds_between_reports()
        self._requested_version, self._rolling_out_at = -1, 0.0
        self._answered_at, self.silent_shards = [0.0] * len(servers), set[int]()
        self._failure: TroupeError | None = None
        self._closed = threading.Event()
        self._beat(0)
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failure:
            raise self._failure
        for shard in self.silent_shards.copy():
            if self.clock.now() - self._answered_at[shard] > self._servers.timeout:
                raise self._clients[shard].unreachable(f"for {self._servers.timeout:g} s, so it has probably died")

    def expect_servers_again(self) -> None:
        self._answered_at = [self.clock.now()] * len(self._servers)

    def members(self, evaluator: bool | None = None) -> list[Member]:
        """Returns every process that has ever reported, or only the evaluators, or only the actors."""
        return [each for each in list(self._members.values()) if evaluator in (None, each.slot == messages.EVALUATOR)]

    def present(self, within: float, evaluator: bool | None = None) -> list[Member]:
        now = self.clock.now()
        return [each for each in self.members(evaluator) if not each.has_left and now - each.heard_at < within]

    def request_rollouts(self, version: int, count: int) -> None:
        """Asks for on-policy rollouts: once for each version, and again if the actors that took them have gone."""
        now, patience = self.clock.now(), _SECONDS_UNTIL_A_REQUEST_IS_LOST + 2 * self.tick
        if self._requests_waiting or any(actor.is_rolling_out for actor in self.present(patience)):
            self._rolling_out_at = now
        if version != self._requested_version or now - self._rolling_out_at > patience:
            self._requested_version, self._rolling_out_at = version, now
            if count:
                messages.send(self._clients[0], messages.ROLLOUT_REQUESTS, {"version": version}, copies=count)

    def announce(self, state: str, cause: str = "") -> None:
        """Tells every role that the run is over. Only the first announcement counts."""
        if self.status["state"] == "running":
            self.status.update(state=state, cause=cause)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=messages.CALL_SECONDS * len(self._clients))
        for client in self._clients[1:]:
            client.close()

    def _seconds_between_reports(self) -> float:
        actors = max(self._expected_actors, len(self.present(self._servers.timeout)))
        return max(min(actors / _REPORTS_PER_SECOND, self._servers.timeout / 4), messages.TICK_SECONDS)

    def _beat(self, shard: int) -> None:
        beat = {"time": self.clock.now(), "tick": self.tick, "is_last": self._closed.is_set()}
        messages.send(self._clients[shard], messages.STATUS, self.status | beat)

    def _keep_in_touch(self) -> None:
        all_visited_at, is_last = 0.0, False
        while not is_last:
            is_last = self._closed.wait(messages.TICK_SECONDS)
            self._visit(0)
            if is_last or self.clock.now() - all_visited_at > messages.HEARTBEAT_SECONDS:
                all_visited_at, self.tick = self.clock.now(), self._seconds_between_reports()
                for shard in range(1, len(self._clients)):
                    self._visit(shard)

    def _visit(self, shard: int) -> None:
        client = self._clients[shard]
        try:
            self._beat(shard)
            if MAIN not in (tables := client.tables(messages.CALL_SECONDS)):
                raise client.table_lost()
            self.shards[shard] = tables[MAIN]
            if shard == 0:
                self._requests_waiting, waiting = tables[messages.ROLLOUT_REQUESTS].size, tables[messages.REPORTS].size
                for report in messages.receive(client, messages.REPORTS, waiting) if waiting else []:
                    self._note(**report)
            self._answered_at[shard] = self.clock.now()
            self.silent_shards.discard(shard)
        except ServerUnreachableError as error:
            self.silent_shards.add(shard)
            if not isinstance(error, TableLostError) and not self._closed.is_set():
                self._servers.reconnect(shard)
                if shard:
                    client.reconnect()
        except Exception as error:  # `check` raises it
            cause = str(error) if isinstance(error, TroupeError) else f"a report is malformed: {error!r}"
            self._failure = self._failure or TroupeError(cause)

    def _note(self, name: str, slot: str, events: list[dict[str, Any]], **report: Any) -> None:
        for event in events:
            self.events.put((slot, event))
        now, before = self.clock.now(), self._members.get(name)
        steps = report["env_steps"] - (before.env_steps if before else 0)
        worked_at = before.worked_at if before and not steps else now
        self._members[name] = self.latest[slot] = Member(slot, **report, heard_at=now, worked_at=worked_at)
        self.actors_steps += 0 if slot == messages.EVALUATOR else steps
