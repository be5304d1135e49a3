"""The learner's tie to the other roles: a thread that beats its heart and gathers their reports."""

import dataclasses
import queue
import secrets
import threading
from collections.abc import Callable
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import Client, ServerUnreachableError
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
    is_rolling_out: bool
    has_left: bool
    heard_at: float
    worked_at: float  # when its steps last rose


class Coordinator:
    def __init__(self, client: Client, status: Callable[[], dict[str, Any]]) -> None:
        self._client, self._status = client, status
        self.clock = AwakeClock(messages.CALL_SECONDS)
        self._id, self._beats = secrets.token_hex(8), 0
        self._members: dict[str, Member] = {}
        self.events: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
        self.tables: dict[str, Any] = client.tables()
        self.failure: TroupeError | None = None
        self._ending: dict[str, str] = {"state": "running"}
        self._closed = threading.Event()
        self._beat()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def members(self, evaluator: bool | None = None) -> list[Member]:
        everyone = list(self._members.copy().values())
        return [member for member in everyone if evaluator in (None, member.slot == EVALUATOR)]

    def in_slot(self, slot: str) -> list[Member]:
        return [member for member in self.members() if member.slot == slot]

    def present(self, within: float, evaluator: bool | None = None) -> list[Member]:
        now = self.clock.now()
        return [each for each in self.members(evaluator) if not each.has_left and now - each.heard_at < within]

    def announce(self, state: str, cause: str = "") -> None:
        """Tell every role that the run is over. Only the first announcement counts."""
        if self._ending["state"] == "running":
            self._ending = {"state": state, "cause": cause}

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=messages.CALL_SECONDS)

    def _beat(self) -> None:
        self._beats += 1
        own = {"id": self._id, "beat": self._beats, "timeout": self._client.timeout, "is_last": self._closed.is_set()}
        messages.send(self._client, messages.STATUS, self._status() | own | self._ending)

    def _keep_in_touch(self) -> None:
        answered_at, is_last = self.clock.now(), False
        while not is_last:
            is_last = self._closed.wait(control.TICK_SECONDS)
            try:
                self._beat()
                self._gather()
                answered_at = self.clock.now()
            except ServerUnreachableError:
                if self.clock.now() - answered_at > self._client.timeout:
                    self.failure = self._client.unreachable(f"for {self._client.timeout:g} s, so it has probably died")
                    return
                if not is_last:
                    self._client.reconnect()
            except Exception as error:
                is_ours = isinstance(error, TroupeError)
                self.failure = self.failure or TroupeError(
                    str(error) if is_ours else f"a report is malformed: {error!r}"
                )

    def _gather(self) -> None:
        tables = self._client.tables(messages.CALL_SECONDS)
        if MAIN not in tables:
            raise TroupeError(f"the server at {self._client.address} has restarted, and lost this run's table.")
        self.tables = tables
        waiting = tables[control.REPORTS].size
        for report in messages.receive(self._client, control.REPORTS, waiting) if waiting else []:
            name, events = report.pop("name"), report.pop("events")
            for event in events:
                self.events.put((report["slot"], event))
            now, before = self.clock.now(), self._members.get(name)
            worked_at = before.worked_at if before and before.env_steps == report["env_steps"] else now
            self._members[name] = Member(**report, heard_at=now, worked_at=worked_at)
