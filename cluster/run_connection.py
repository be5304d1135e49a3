"""An actor's or evaluator's connection to its run: it reports, follows the learner's status, and notices the end."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import Client, ServerUnreachableError, Tables
from ..replay.reverb.marks import is_later_shard
from ..replay.reverb.servers import Servers
from ..runtime.clocks import AwakeClock
from ..runtime.closing import is_closing
from ..runtime.errors import RunLostError, TroupeError
from ..runtime.interrupts import Interrupts
from ..runtime.keys import Key
from ..runtime.stopwatch import Stopwatch
from . import control

_SECONDS_TO_NOTICE_THE_END = 3.0
_SECONDS_TO_START = 60.0


class RunConnection:
    """A thread does the talking, so the run still hears from, and can end, a role whose environment hangs."""

    def __init__(
        self, addresses: Sequence[str], key: Key | None, slot: str, wait: float, interrupts: Interrupts
    ) -> None:
        self._clock, self._interrupts = AwakeClock(messages.CALL_SECONDS), interrupts
        self.addresses, self.client = addresses, Client(addresses[0], 20.0, key)
        self.servers: Servers | None = None  # an actor's, which are connected anew along with this
        held = self.client.wait_for(
            lambda tables: _has_run(tables) or is_later_shard(tables),
            wait,
            "no learner's run was there. Check the address, and that `troupe replay` has --key or --open-server.",
        )
        if is_later_shard(held):
            raise TroupeError(f"{addresses[0]} is not its run's first shard. Give that one's address first, or alone.")
        self.description = messages.receive(self.client, control.RUN)[0]
        if (theirs := self.description.get("version")) != messages.version():
            raise TroupeError(f"the run uses Troupe {theirs}, but this actor has {messages.version()}.")
        self.status = messages.receive(self.client, messages.STATUS)[0]
        self.client.timeout = self.status["timeout"]
        self.env_steps, self.waited, self.is_rolling_out = 0, 0.0, False
        self.stopwatch = Stopwatch()
        self.failure: TroupeError | None = None
        self._name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._slot, self._events = slot, list[dict[str, Any]]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._began, self._alive_at = self._clock.now(), float("inf")
        self._owner = threading.get_ident()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        """Call this often: it is also the sign that the caller is not stuck."""
        self._alive_at = self._clock.now()
        return self.failure is not None or self.status["state"] != "running" or bool(self._interrupts.received)

    def allow_time(self, compiling: bool = False) -> None:
        """Until the next `is_over`, the caller waits for the server, or needs longer because it starts up."""
        self._alive_at = self._clock.now() + _SECONDS_TO_START if compiling else float("inf")

    def tell(self, **event: Any) -> None:
        """Add to the next report."""
        with self._lock:
            self._events.append(event)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=2 * messages.CALL_SECONDS)
        with contextlib.suppress(ServerUnreachableError):
            self._report(has_left=True)
        self.client.close()
        if self.servers:
            self.servers.close()

    def _report(self, has_left: bool = False) -> None:
        with self._lock:
            events = list(self._events)
        report = {
            "name": self._name,
            "slot": self._slot,
            "env_steps": self.env_steps,
            "seconds": self._clock.now() - self._began,
            "waited": self.waited,
            "spent": self.stopwatch.read(),
            "is_rolling_out": self.is_rolling_out,
            "has_left": has_left,
            "events": events,
        }
        messages.send(self.client, control.REPORTS, report)
        with self._lock:
            del self._events[: len(events)]

    def _keep_in_touch(self) -> None:
        try:
            self._follow_status()
        except Exception as error:
            self.failure = (
                error if isinstance(error, TroupeError) else TroupeError(f"lost touch with the run: {error!r}")
            )
        ended_at = self._clock.now()
        for _ in range(2):  # the second time, after an exception raised in the main thread to unwind it
            while not self._closed.wait(_SECONDS_TO_NOTICE_THE_END):
                if not is_closing() or self._clock.now() - ended_at > self.description["config"]["env_timeout"]:
                    break
            else:
                return
            self._interrupts.force()
        if self.failure:  # the main thread is stuck, and nothing can raise in it
            print(f"error: {self.failure}", file=sys.stderr, flush=True)
        os._exit(1 if self.failure else 0)

    def _follow_status(self) -> None:
        heard_at = self._clock.now()
        while self.status["state"] == "running" and not self._closed.wait(self.status["tick"]):
            self._check_for_hang()
            silence = "the learner has been silent"
            try:
                for status in messages.receive(self.client, messages.STATUS):
                    if status["id"] != self.status["id"]:
                        raise TroupeError("the server now hosts another run.")
                    if status != self.status:
                        self.status, heard_at = status, self._clock.now()
                self._report()
            except ServerUnreachableError:
                silence = f"the Reverb server at {self.client.address} has not answered"
                self.client.reconnect()
                if self.servers:
                    self.servers.reconnect(0)
            if self._clock.now() - heard_at > self.client.timeout:
                raise RunLostError(f"{silence} for {self.client.timeout:g} s, so it has probably died.")
        if self.status["state"] == "failed":
            raise RunLostError(f"the learner failed: {self.status['cause']}")

    def _check_for_hang(self) -> None:
        limit = self.description["config"]["env_timeout"]
        if self._clock.now() - self._alive_at > limit:
            frames = [frame for ident, frame in sys._current_frames().items() if ident == self._owner]
            stack = "".join(traceback.format_stack(frames[0])[-4:]) if frames else ""
            message = f"the environment has hung for {limit:g} s (env_timeout), at:\n{stack.rstrip()}"
            self.tell(error=message)
            with contextlib.suppress(ServerUnreachableError):
                self._report()
            raise TroupeError(message)


def _has_run(tables: Tables) -> bool:
    return control.RUN in tables and tables[messages.STATUS].size and tables[control.RUN].size
