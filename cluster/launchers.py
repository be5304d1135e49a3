"""Start actors and the evaluator as local processes, and restart those that fail."""

import subprocess
from collections.abc import Sequence
from typing import Protocol

from ..runtime.processes import describe_exit, end_child, start_module
from . import roles


class Launcher(Protocol):
    def failures(self) -> list[tuple[str, str, bool]]:
        """For each role that has ended since the last call: its slot, how it ended, and whether it is restarted."""

    def kill(self, slot: str) -> None:
        """End a role that hangs. It then counts as failed."""

    def close(self) -> None: ...


class LocalLauncher:
    def __init__(self, address: str, slots: Sequence[str], max_restarts: int) -> None:
        self._address = address
        self._restarts_left = dict.fromkeys(slots, max_restarts)
        self._children = {slot: self._start(slot) for slot in slots}

    def failures(self) -> list[tuple[str, str, bool]]:
        found = []
        for slot, child in list(self._children.items()):
            if (code := child.poll()) is not None:
                found.append((slot, describe_exit(code), self._restarts_left[slot] > 0))
                del self._children[slot]
                if self._restarts_left[slot]:
                    self._restarts_left[slot] -= 1
                    self._children[slot] = self._start(slot)
        return found

    def kill(self, slot: str) -> None:
        if slot in self._children:
            end_child(self._children[slot])

    def close(self) -> None:
        for child in self._children.values():
            end_child(child)

    def _start(self, slot: str) -> subprocess.Popen[bytes]:
        return start_module(roles.__name__, self._address, slot, environment=roles.ROLE_ENVIRONMENT)
