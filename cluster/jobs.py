"""A process that is given its orders on standard input, where no other user sees them, and tells how it fares."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple, Protocol

from ..runtime.processes import describe_exit, end_child, start_module


class JobStatus(NamedTuple):
    notes: dict[str, Any]  # all that it has told so far
    output: str  # since the last time, if it is captured
    end: str | None  # how it has ended, if it has


class Job(Protocol):
    def status(self) -> JobStatus: ...

    def terminate(self) -> None: ...

    def close(self) -> None: ...


class LocalJob:
    def __init__(self, module: str, orders: dict[str, Any], environment: Mapping[str, str], is_captured: bool) -> None:
        self._notes, self._output, self._shown = _appended_file(), _appended_file(), 0
        streams = dict.fromkeys(["stdout", "stderr"] if is_captured else [], self._output)
        number = self._notes.fileno()
        self._process = start_module(
            module, str(number), environment=environment, pass_fds=[number], orders=json.dumps(orders), **streams
        )

    def status(self) -> JobStatus:
        code = self._process.poll()
        notes = [json.loads(line) for line in _read(self._notes, 0).split(b"\n")[:-1]]
        output = _read(self._output, self._shown)
        self._shown += len(output)
        merged = {name: value for note in notes for name, value in note.items()}
        return JobStatus(merged, output.decode(errors="replace"), None if code is None else describe_exit(code))

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        end_child(self._process)
        self._notes.close()
        self._output.close()


def take_orders() -> tuple[dict[str, Any], Callable[..., None]]:
    """In the job's own process: its orders, and the function that tells a note."""

    def tell(**note: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk, its exit code must do
            os.write(int(sys.argv[1]), json.dumps(note).encode() + b"\n")

    return json.load(sys.stdin), tell


def _appended_file() -> IO[bytes]:
    return tempfile.TemporaryFile("a+b")


def _read(file: IO[bytes], start: int) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size - start, start)
