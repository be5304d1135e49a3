"""Trains a sweep's runs in child processes. Each takes one job after another, and keeps what it has compiled."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

from ...configs.layers import Layer
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import FolderBusyError, SaveError, SweepError, TroupeError, warn
from ...runtime.processes import describe_exit, end_child, start_module
from ...runtime.users_code import describe
from ...runtime.xla.process import claim_process
from ..training.settings import settle_run
from .jobs import InTurn, Job, Outcome

SECONDS_TO_SAVE = 600
_ERRORS = (FolderBusyError, SweepError, SaveError, TroupeError)  # narrowest first


def portable(job: Job) -> Job:
    """Return the job with its settings as plain data, such as `MODULE:NAME` in place of a function."""
    return job._replace(layers=[Layer(plain(values_of(*settle_run(job.agent, job.layers))), is_stored=True)])


class JobProcess:
    def __init__(self, searched: Collection[str], variables: Mapping[str, str], stderr: IO[str] | None = None) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            number = theirs.fileno()
            self.child = start_module(
                __name__, str(number), *searched, environment=variables, pass_fds=[number], stderr=stderr
            )

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, job: Job) -> None:
        with contextlib.suppress(OSError):  # `receive` reports that the process has ended
            self.connection.send(job)

    def receive(self) -> Outcome | int:
        """Return the job's outcome, or the exit code of a process that has ended without one."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(timeout=5)
            end_child(self.child)
            return self.child.returncode or 0

    def close(self) -> None:
        end_child(self.child)
        self.connection.close()


class InProcesses:
    """A runner with up to `count` processes on this machine."""

    shows_progress, manner = False, "side by side"

    def __init__(self, count: int, variables: Mapping[str, str], searched: Collection[str]) -> None:
        self._count, self._variables, self._searched = count, variables, searched
        self._processes: list[JobProcess] = []
        self._busy: dict[Any, Job] = {}  # by process

    @property
    def room(self) -> int:
        return self._count - len(self._busy)

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        while waiting and self.room:
            if len(self._processes) == len(self._busy):
                self._processes.append(JobProcess(self._searched, self._variables))
            process = next(each for each in self._processes if each not in self._busy)
            process.send(job := portable(waiting.pop(0)))
            self._busy[process] = job
        if not self._busy:
            return []
        ready: Any = wait(list(self._busy))[0]
        job, outcome = self._busy.pop(ready), ready.receive()
        if isinstance(outcome, int):
            advice = " If memory ran out, lower --jobs." if outcome < 0 else ""
            raise TroupeError(
                f"the process that trained {job.folder} {describe_exit(outcome)}.{advice} "
                "The same command goes on from the runs' checkpoints."
            )
        return [(job, outcome)]

    def close(self) -> None:
        """Let the runs that are under way save, unless another Ctrl-C comes."""
        try:
            for process in self._busy:
                process.child.terminate()
            deadline = time.monotonic() + SECONDS_TO_SAVE
            for process, job in self._busy.items():
                if wait([process], deadline - time.monotonic()) and isinstance(error := process.receive(), TroupeError):
                    warn(f"{job.folder}: {error}")
        finally:
            for process in self._processes:
                process.close()


def _work(connection: Connection, searched: Collection[str]) -> None:
    claim_process()
    runner = InTurn(quiet=True, searched=searched)
    while job := connection.recv():
        try:
            ((_, outcome),) = runner.advance([job])
        except Exception as error:  # it stops the whole sweep, as it would in the sweep's own process
            outcome = error if isinstance(error, TroupeError) else SweepError(f"in {job.folder}, {describe(error)}")
        # Only the message and the kind are sent, since a user's own class of error may not survive pickling.
        connection.send(next((kind(str(outcome)) for kind in _ERRORS if isinstance(outcome, kind)), None))
        sys.stdout.flush()


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as to_parent, contextlib.suppress(KeyboardInterrupt):
        _work(to_parent, sys.argv[2:])
