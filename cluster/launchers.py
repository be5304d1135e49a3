"""Start actors and the evaluator as local processes, and restart those that fail."""

import contextlib
import signal
import subprocess
from collections.abc import Sequence
from typing import Protocol

from ..runtime.clocks import wait_awake
from ..runtime.keys import Key
from ..runtime.processes import describe_exit, end_child, start_module
from ..runtime.xla.process import ROLE_ENVIRONMENT
from . import roles


class Launcher(Protocol):
    def failures(self) -> list[tuple[str, str, bool]]:
        """For each role that has ended since the last call: its slot, how it ended, and whether it is restarted."""

    def kill(self, slot: str) -> None:
        """End a role that hangs. It then counts as failed."""

    def close(self) -> None:
        """End every role, once it has closed its environments."""


class LocalLauncher:
    def __init__(self, address: str, key: Key | None, slots: Sequence[str], seconds_to_close: float) -> None:
        self._address, self._pem, self._seconds_to_close = address, key.pem if key else "", seconds_to_close
        self._children = {slot: self._start(slot) for slot in slots}

    def failures(self) -> list[tuple[str, str, bool]]:
        found = []
        for slot, child in self._children.items():
            if (code := child.poll()) is not None:
                found.append((slot, describe_exit(code), True))
                self._children[slot] = self._start(slot)
        return found

    def kill(self, slot: str) -> None:
        end_child(self._children[slot])

    def close(self) -> None:
        try:
            for child in self._children.values():
                child.terminate()
                child.send_signal(signal.SIGCONT)
            wait_awake(self._have_ended, self._seconds_to_close)
        finally:
            for child in self._children.values():
                end_child(child)

    def _have_ended(self, timeout: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self._children.values():
                child.wait(timeout)
            return True
        return False

    def _start(self, slot: str) -> subprocess.Popen[bytes]:
        return start_module(roles.__name__, self._address, slot, environment=ROLE_ENVIRONMENT, orders=self._pem)
