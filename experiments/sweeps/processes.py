"""Runs side by side, each in a process that goes on to the next one with what it has compiled."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ...configs.catalog import config_type
from ...configs.layers import Layer, all_settings
from ...configs.yaml_text import plain
from ...runtime.errors import SaveError, TroupeError, warn
from ...runtime.library_logs import quieten_libraries
from ...runtime.processes import describe_exit, end_child, start_module
from ...runtime.xla.process import claim_process
from ..loops.compiled.cohort import Cohort
from ..training.invocation import Invocation
from .jobs import Job, Outcome

_SECONDS_TO_SAVE = 600


class SideBySide:
    shows_progress = False

    def __init__(self, count: int, environment: Mapping[str, str], searched: Collection[str]) -> None:
        self._count, self._environment, self._searched = count, environment, searched
        self._processes: dict[Any, subprocess.Popen[bytes]] = {}  # by their connections
        self._busy: dict[Any, Job] = {}

    @property
    def room(self) -> int:
        return self._count - len(self._busy)

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        while waiting and self.room:
            job = waiting.pop(0)
            try:
                message = _as_message(job)
            except TroupeError as error:  # a searched value that is refused
                return [(job, error)]
            connection = next((each for each in self._processes if each not in self._busy), None) or self._start()
            self._busy[connection] = job
            with contextlib.suppress(OSError):  # its death is named below
                connection.send_bytes(message)
        return [self._receive(connection) for connection in wait(list(self._busy))] if self._busy else []

    def close(self) -> None:
        """Runs that are under way save first, unless another Ctrl-C comes."""
        try:
            for connection in self._busy:
                self._processes[connection].terminate()
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            while self._busy and (ready := wait(list(self._busy), deadline - time.monotonic())):
                for connection in ready:
                    with contextlib.suppress(TroupeError):  # it had not begun, or has saved and ended
                        job, outcome = self._receive(connection)
                        if isinstance(outcome, TroupeError):
                            warn(f"{job.folder}: {outcome}")
        finally:
            for connection, process in self._processes.items():
                end_child(process)
                connection.close()

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            number = theirs.fileno()
            process = start_module(
                __name__, str(number), *self._searched, environment=self._environment, pass_fds=[number]
            )
        connection = Connection(ours.detach())
        self._processes[connection] = process
        return connection

    def _receive(self, connection: Any) -> tuple[Job, Outcome]:
        job = self._busy.pop(connection)
        try:
            answer = json.loads(connection.recv_bytes())
        except (EOFError, OSError):
            process = self._processes[connection]
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=5)
            end_child(process)
            advice = " If memory ran out, lower --jobs." if process.returncode < 0 else ""
            raise TroupeError(
                f"the process that trained {job.folder} {describe_exit(process.returncode)}.{advice} "
                "The same command goes on from the runs' checkpoints."
            ) from None
        if "error" in answer:
            return job, (SaveError if answer["in_saving"] else TroupeError)(answer["error"])
        return job, answer["return"]


def _as_message(job: Job) -> bytes:
    known = all_settings(config_type(job.agent))
    layers = [(plain(layer.convert(known, job.agent)), layer.file, layer.is_stored) for layer in job.layers]
    return json.dumps([job.trial, job.seed, job.agent, layers, str(job.folder)]).encode()


def _work(connection: Connection, searched: Collection[str]) -> None:
    quieten_libraries()
    claim_process()
    invocation = Invocation(quiet=True, cohort=Cohort(searched))
    while True:
        trial, seed, agent, described, folder = json.loads(connection.recv_bytes())
        layers = [Layer(values, file, is_stored=is_stored) for values, file, is_stored in described]
        outcome = Job(trial, seed, agent, layers, Path(folder)).carry_out(invocation)
        if isinstance(outcome, TroupeError):
            answer = {"error": str(outcome), "in_saving": isinstance(outcome, SaveError)}
        else:
            answer = {"return": outcome}
        connection.send_bytes(json.dumps(answer).encode())
        sys.stdout.flush()


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as to_parent, contextlib.suppress(KeyboardInterrupt):
        _work(to_parent, sys.argv[2:])
