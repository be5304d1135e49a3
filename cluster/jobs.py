"""A job is a child process that takes orders on standard input, where no other user sees them, and sends notes back."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any

from ..runtime.errors import TroupeError
from ..runtime.processes import describe_exit, end_child, start_module

_SECONDS_THAT_CLEAR_RESTARTS = 300.0


class Job:
    """Runs `python -m module`. Its `slot` is on the command line only so that users can tell the processes apart."""

    def __init__(
        self, module: str, slot: str, orders: dict[str, Any], variables: Mapping[str, str], captures: bool = False
    ) -> None:
        self._notes, self._output = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115
        self._bytes_shown, descriptor = 0, self._notes.fileno()
        options: Any = {"stdout": self._output, "stderr": self._output} if captures else {}
        text = json.dumps(orders | {"notes": descriptor})
        self._process = start_module(module, slot, environment=variables, orders=text, pass_fds=[descriptor], **options)

    def death(self) -> str | None:
        """Says how the process has ended, or returns None if it is running."""
        return None if (code := self._process.poll()) is None else describe_exit(code)

    def notes(self) -> dict[str, Any]:
        lines = _read(self._notes, 0).split(b"\n")[:-1]
        return {name: value for line in lines for name, value in json.loads(line).items()}

    def output(self) -> str:
        """Returns what it has printed since the last call, if its output is captured."""
        new = _read(self._output, self._bytes_shown)
        self._bytes_shown += len(new)
        return new.decode(errors="replace")

    def terminate(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # in case it is suspended

    def close(self) -> None:
        end_child(self._process)
        self._notes.close()
        self._output.close()


def take_orders() -> tuple[dict[str, Any], Callable[..., None]]:
    """In the job's own process, returns its orders and the function that sends a note."""
    orders = json.load(sys.stdin)

    def tell(**note: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the parent still sees that the process has ended
            os.write(orders["notes"], json.dumps(note).encode() + b"\n")

    return orders, tell


class Restarts:
    """Holds restarts in a row to a `limit`. Five minutes of work clear them, so that rare faults never end a run."""

    def __init__(self, limit: int) -> None:
        self.total, self._in_a_row, self._limit = 0, 0, limit

    def count(self, seconds_worked: float, failure: str, details: str = ".") -> None:
        """Counts one more restart, or raises the `failure` if that would pass the limit."""
        if seconds_worked > _SECONDS_THAT_CLEAR_RESTARTS:
            self._in_a_row = 0
        if self._in_a_row >= self._limit:
            raise TroupeError(f"{failure}, after {self._in_a_row} restarts in a row (max_restarts){details}") from None
        self.total, self._in_a_row = self.total + 1, self._in_a_row + 1


def _read(file: IO[bytes], start: int) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size - start, start)
