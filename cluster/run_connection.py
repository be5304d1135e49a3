"""An actor's or evaluator's link to its run. It sends reports, follows the learner's status, and notices the end."""

import contextlib
import math
import os
import secrets
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from ..replay.reverb import messages
from ..replay.reverb.client import Client, ServerUnreachableError, Tables
from ..replay.reverb.servers import SHARD, Servers, label_in
from ..runtime.addresses import is_loopback, split_address
from ..runtime.clocks import AwakeClock, Stopwatch
from ..runtime.errors import RunLostError, TroupeError
from ..runtime.interrupts import Interrupts, is_closing
from ..runtime.keys import Key

_SECONDS_TO_NOTICE_THE_END = 3.0
_SECONDS_TO_START = 60.0


class RunConnection:
    """Its own thread talks to the run, so a role whose environment hangs is still heard, and can be ended."""

    def __init__(
        self, addresses: Sequence[str], key: Key | None, slot: str, wait: float, interrupts: Interrupts
    ) -> None:
        self._clock, self._interrupts = AwakeClock(messages.CALL_SECONDS), interrupts
        with contextlib.closing(Client(addresses[0], 20.0, key)) as first:
            self.description, self.status = _find_run(first, wait)
        others = [_seen_through(addresses[0], address) for address in self.description["shards"][1:]]
        self.servers = Servers([addresses[0], *(addresses[1:] or others)], self.status["timeout"], key)
        self.client = self.servers.control
        self.env_steps, self._waited, self.is_rolling_out = 0, 0.0, False
        self.stopwatch = Stopwatch()
        self.failure: Exception | None = None
        self._name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._slot, self._events = slot, list[dict[str, Any]]()
        self._closed = threading.Event()
        self._began, self._alive_at = self._clock.now(), math.inf
        self._owner = threading.get_ident()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        """Returns whether the role should stop. Call this often, since it also shows that the caller is not stuck."""
        self._alive_at = self._clock.now()
        return self.failure is not None or self.status["state"] != "running" or bool(self._interrupts.received)

    def allow_time_to_compile(self) -> None:
        """Gives the caller longer than `env_timeout` until its next call of `is_over`."""
        self._alive_at = self._clock.now() + _SECONDS_TO_START

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts the block as time spent waiting for the server or the learner, and never as a hang."""
        began, self._alive_at = self._clock.now(), math.inf
        try:
            yield
        finally:
            self._alive_at = self._clock.now()
            self._waited += self._alive_at - began

    def tell(self, **event: Any) -> None:
        """Adds an event to the next report."""
        self._events.append(event)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=2 * messages.CALL_SECONDS)
        with contextlib.suppress(ServerUnreachableError):
            self._report(has_left=True)
        self.servers.close()

    def _report(self, has_left: bool = False) -> None:
        events = self._events.copy()
        report = {
            "name": self._name,
            "slot": self._slot,
            "env_steps": self.env_steps,
            "seconds": self._clock.now() - self._began,
            "waited": self._waited,
            "spent": self.stopwatch.read(),
            "is_rolling_out": self.is_rolling_out,
            "has_left": has_left,
            "events": events,
        }
        messages.send(self.client, messages.REPORTS, report)
        del self._events[: len(events)]

    def _keep_in_touch(self) -> None:
        """Follows the run until it ends. Then ends this process by force, if its main thread does not end it."""
        try:
            self._follow_status()
        except Exception as error:
            is_known = isinstance(error, TroupeError)
            self.failure = error if is_known else TroupeError(f"lost touch with the run: {error!r}")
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
                self.servers.reconnect(0)
            if self._clock.now() - heard_at > self.client.timeout:
                raise RunLostError(f"{silence} for {self.client.timeout:g} s, so it has probably died.")
        if self.status["state"] == "failed":
            raise RunLostError(f"the learner failed: {self.status['cause']}")

    def _check_for_hang(self) -> None:
        limit = self.description["config"]["env_timeout"]
        if self._clock.now() - self._alive_at > limit:
            stack = "".join(traceback.format_stack(sys._current_frames()[self._owner], limit=4))
            message = f"the environment has hung for {limit:g} s (env_timeout), at:\n{stack.rstrip()}"
            self.tell(error=message)
            with contextlib.suppress(ServerUnreachableError):
                self._report()
            raise TroupeError(message)


def _find_run(client: Client, wait: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Waits until a learner has a run on this server, and returns the run's description and status."""

    def has_run(tables: Tables) -> bool:
        if label_in(tables, SHARD).partition(" ")[0] not in ("", "0"):
            raise TroupeError(f"{client.address} is not its run's first shard. Give that shard first, or alone.")
        return all(name in tables and tables[name].size for name in (messages.RUN, messages.STATUS))

    cure = "Check the address, and that `troupe replay` has --key or --open-server."
    client.wait_for(has_run, wait, f"no learner's run was there. {cure}")
    description = messages.receive(client, messages.RUN)[0]
    if (theirs := description.get("version")) != messages.version():
        raise TroupeError(f"the run uses Troupe {theirs}, but this actor has {messages.version()}.")
    return description, messages.receive(client, messages.STATUS)[0]


def _seen_through(first: str, address: str) -> str:
    """Translates a shard's address as the learner has it. The learner's loopback is the host of the `first` shard."""
    host, port = split_address(address)
    return f"{first.rpartition(':')[0]}:{port}" if is_loopback(host) else address
