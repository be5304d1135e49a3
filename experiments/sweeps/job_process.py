"""A process that carries out one job after another, and keeps what it has compiled."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from ...configs.catalog import config_type
from ...configs.layers import Layer, all_settings
from ...configs.yaml_text import plain
from ...runtime.errors import FolderBusyError, SaveError, SweepError, TroupeError
from ...runtime.library_logs import quieten_libraries
from ...runtime.processes import end_child, start_module
from ...runtime.users_code import describe
from ...runtime.xla.process import claim_process
from ..loops.compiled.cohort import Cohort
from ..training.invocation import Invocation
from .jobs import Job, Outcome

SECONDS_TO_SAVE = 600
_ERRORS = {kind.__name__: kind for kind in (FolderBusyError, SweepError, SaveError, TroupeError)}  # narrowest first


class JobProcess:
    def __init__(
        self, searched: Collection[str], environment: Mapping[str, str], stderr: IO[Any] | None = None
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            number = theirs.fileno()
            self.child = start_module(
                __name__, str(number), *searched, environment=environment, pass_fds=[number], stderr=stderr
            )
        self.connection = Connection(ours.detach())

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` tells of its death
            self.connection.send_bytes(message)

    def receive(self) -> bytes | None:
        """None once it has ended."""
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(timeout=5)
            end_child(self.child)
            return None

    def close(self) -> None:
        end_child(self.child)
        self.connection.close()


def as_message(job: Job) -> bytes:
    known = all_settings(config_type(job.agent))
    layers = [(plain(layer.convert(known, job.agent)), layer.file, layer.is_stored) for layer in job.layers]
    return json.dumps(job._asdict() | {"layers": layers, "root": str(job.root)}).encode()


def as_outcome(answer: bytes) -> Outcome:
    kind, message = json.loads(answer)
    return _ERRORS[kind](message) if kind else None


def _work(connection: Connection, searched: Collection[str]) -> None:
    quieten_libraries()
    claim_process()
    invocation = Invocation(quiet=True, cohort=Cohort(searched))
    while True:
        fields = json.loads(connection.recv_bytes())
        layers = [Layer(values, file, is_stored=is_stored) for values, file, is_stored in fields["layers"]]
        job = Job(**fields | {"layers": layers, "root": Path(fields["root"])})
        try:
            outcome = job.carry_out(invocation)
        except Exception as error:  # it stops the whole sweep, as it would in the sweep's own process
            outcome = error if isinstance(error, TroupeError) else SweepError(f"in {job.folder}, {describe(error)}")
        kind = next((name for name, each in _ERRORS.items() if isinstance(outcome, each)), None)
        connection.send_bytes(json.dumps([kind, str(outcome)]).encode())
        sys.stdout.flush()


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as to_parent, contextlib.suppress(KeyboardInterrupt):
        _work(to_parent, sys.argv[2:])
