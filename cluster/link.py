"""An actor's or evaluator's tie to its run: it reports, follows the learner's status, and notices the end."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from typing import Any

from ..replay.reverb.client import Client, ServerUnreachableError
from ..runtime.errors import TroupeError
from . import control

_SECONDS_TO_NOTICE_THE_END = 3.0
_SECONDS_TO_START = 60.0


class Link:
    """A thread does the talking, so the run still hears from, and can end, a role whose environment hangs."""

    def __init__(self, address: str, slot: str, wait: float) -> None:
        self.client = Client(address, 20.0)
        self.client.wait_for(
            lambda tables: control.STATUS in tables and tables[control.STATUS].size and tables[control.RUN].size,
            wait,
            "no learner's run was there. Check the address, and that `troupe replay` has --open-server.",
        )
        self.description = control.receive(self.client, control.RUN)[0]
        if (theirs := self.description.get("version")) != control.version():
            raise TroupeError(f"the run uses Troupe {theirs}, but this actor has {control.version()}.")
        self.status = control.receive(self.client, control.STATUS)[0]
        self.client.timeout = self.status["timeout"]
        self.env_steps, self.waited, self.is_rolling_out = 0, 0.0, False
        self.failure: TroupeError | None = None
        self._name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._slot, self._events = slot, list[dict[str, Any]]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._began, self._alive_at = time.monotonic(), float("inf")
        self._owner = threading.get_ident()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        """Call this often: it is also the sign that the caller is not stuck."""
        self._alive_at = time.monotonic()
        return self.failure is not None or self.status["state"] != "running"

    def allow_time(self, compiling: bool = False) -> None:
        """Until the next `is_over`, the caller waits for the server, or needs longer because it starts up."""
        self._alive_at = time.monotonic() + _SECONDS_TO_START if compiling else float("inf")

    def tell(self, **event: Any) -> None:
        """Add to the next report."""
        with self._lock:
            self._events.append(event)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=2 * control.CALL_SECONDS)
        with contextlib.suppress(ServerUnreachableError):
            self._report(has_left=True)
        self.client.close()

    def _report(self, has_left: bool = False) -> None:
        with self._lock:
            events = list(self._events)
        report = {
            "name": self._name,
            "slot": self._slot,
            "env_steps": self.env_steps,
            "seconds": time.monotonic() - self._began,
            "waited": self.waited,
            "is_rolling_out": self.is_rolling_out,
            "has_left": has_left,
            "events": events,
        }
        control.send(self.client, control.REPORTS, report)
        with self._lock:
            del self._events[: len(events)]

    def _keep_in_touch(self) -> None:
        try:
            self._follow_status()
        except Exception as error:
            self.failure = (
                error if isinstance(error, TroupeError) else TroupeError(f"lost touch with the run: {error!r}")
            )
        if self._closed.wait(_SECONDS_TO_NOTICE_THE_END):
            return
        if self.failure:  # the main thread is stuck, and nothing can raise in it
            print(f"error: {self.failure}", file=sys.stderr, flush=True)
        os._exit(1 if self.failure else 0)

    def _follow_status(self) -> None:
        heard_at = time.monotonic()
        # Slower with more actors, so that reports never crowd out the items.
        tick = control.TICK_SECONDS * min(max(self.description["config"]["actors"] / 4, 1), 5)
        while self.status["state"] == "running" and not self._closed.wait(tick):
            self._check_for_hang()
            silence = "the learner has been silent"
            try:
                for status in control.receive(self.client, control.STATUS):
                    if status["id"] != self.status["id"]:
                        raise TroupeError("the server now hosts another run.")
                    if status != self.status:
                        self.status, heard_at = status, time.monotonic()
                self._report()
            except ServerUnreachableError:
                silence = f"the Reverb server at {self.client.address} has not answered"
                self.client.reconnect()
            if time.monotonic() - heard_at > self.client.timeout:
                raise TroupeError(f"{silence} for {self.client.timeout:g} s, so it has probably died.")
        if self.status["state"] == "failed":
            raise TroupeError(f"the learner failed: {self.status['cause']}")

    def _check_for_hang(self) -> None:
        limit = self.description["config"]["env_timeout"]
        if time.monotonic() - self._alive_at > limit:
            frames = [frame for ident, frame in sys._current_frames().items() if ident == self._owner]
            stack = "".join(traceback.format_stack(frames[0])[-4:]) if frames else ""
            message = f"the environment has hung for {limit:g} s (env_timeout), at:\n{stack.rstrip()}"
            self.tell(error=message)
            with contextlib.suppress(ServerUnreachableError):
                self._report()
            raise TroupeError(message)
