"""Steps environments in subprocesses, each of which runs `worker_main` and holds several of them."""

import bisect
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from typing import IO, Any

import numpy as np

from ...runtime.clocks import wait_awake
from ...runtime.errors import TroupeError, warn
from ...runtime.interrupts import releasing
from ...runtime.processes import describe_exit, end_child, start_module
from ...runtime.xla.process import CPU_ONLY
from ..specs.spaces import Nest
from ..suites.sources import EnvironmentSource
from .calls import Call
from .pools import BadOutputError, Outcome
from .shared_batch import Rows, SharedBatch, row_types, unnamed_file
from .worker_link import RESET, STEP, Link

_LEAST_SECONDS_TO_START = 120.0
_SECONDS_TO_EXIT = 1.0


class WorkerPool:
    """Divides the environments into runs of consecutive ones, and gives each run to a worker."""

    steps_rows_alone = True

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int], workers: int, timeout: float) -> None:
        self.workers: list[_Worker] = []
        self._count = count = len(seeds)
        try:
            with unnamed_file() as memory:
                for rows in np.array_split(np.arange(count), min(workers, count)):
                    self.workers.append(_Worker(source.name, range(rows[0], rows[-1] + 1), memory, timeout))
                for worker in self.workers:
                    worker.send((source, [seeds[row] for row in worker.rows], worker.rows.start, count))
                self.spec, *others = [worker.receive(_LEAST_SECONDS_TO_START) for worker in self.workers]
                if any(row_types(other) != row_types(self.spec) for other in others):
                    raise TroupeError(f"the instances of {source.name} have spaces of different shapes or types.")
                self._batch = SharedBatch(memory, self.spec, count, source.reading.info)
        except BaseException:
            self.close()
            raise

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        rows, workers = self._mark(indices)
        self._batch.seeds[rows] = seeds
        _order(workers, RESET)
        return self._batch.read_observations(rows)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        rows, workers = self._mark(indices)
        self._batch.write_actions(rows, actions)
        _order(workers, STEP)
        return self._batch.read_outcome(rows)

    def call(self, call: Call) -> None:
        _order(self.workers, call)

    def render(self) -> None:
        """Draws nothing: a video is made in the run's own process."""

    def close(self) -> None:
        """Has all workers close their environments at the same time, and then ends them."""
        workers, self.workers = self.workers, []
        with releasing(), contextlib.ExitStack() as ending:
            for worker in workers:
                ending.callback(end_child, worker.process)
                ending.callback(worker.link.connection.close)
            for worker in workers:
                worker.ask_to_close()
            for worker in workers:
                worker.wait_until_closed()

    def _mark(self, indices: Sequence[int]) -> tuple[Rows, list["_Worker"]]:
        """Marks the rows that the next order is for, and returns them with the workers that hold them."""
        is_everyone = len(indices) == self._count
        self._batch.is_asked.fill(is_everyone)
        if is_everyone:
            return slice(None), self.workers
        self._batch.is_asked[indices] = True
        return indices, [worker for worker in self.workers if worker.holds_any_of(indices)]


def _order(workers: Sequence["_Worker"], order: bytes | Call) -> None:
    for worker in workers:
        worker.is_stepping = isinstance(order, bytes)
        worker.send(order)
    for worker in workers:
        worker.receive()


class _Worker:
    """The run's handle on one worker process."""

    def __init__(self, name: str, rows: range, memory: IO[bytes], timeout: float) -> None:
        self._name, self.rows, self._timeout, self.is_stepping = name, rows, timeout, False
        self._which = f"environments {rows[0]} to {rows[-1]}" if len(rows) > 1 else f"environment {rows[0]}"
        ours, theirs = Pipe()
        self.link, module = Link(ours), f"{__package__}.worker_main"
        with theirs:
            numbers = [theirs.fileno(), memory.fileno()]
            self.process = start_module(module, *map(str, numbers), environment=CPU_ONLY, pass_fds=numbers)

    def holds_any_of(self, indices: Sequence[int]) -> bool:
        return bisect.bisect_left(indices, self.rows.start) < bisect.bisect_left(indices, self.rows.stop)

    def send(self, message: Any) -> None:
        try:
            self.link.send(message)
        except OSError:
            raise self._death() from None

    def receive(self, least_seconds: float = 0.0) -> Any:
        try:
            if not self.link.wait(timeout := max(self._timeout, least_seconds)):
                raise TroupeError(
                    f"{self._name} did not answer for {timeout:g} s, in the worker of {self._which}. "
                    "If it is slow, raise env_timeout."
                )
            reply = self.link.receive()
        except (EOFError, OSError):
            raise self._death() from None
        self.is_stepping = False
        if isinstance(reply, BadOutputError):
            raise BadOutputError(self.rows[reply.args[0]], reply.args[1])
        if isinstance(reply, TroupeError):
            raise reply
        return reply

    def ask_to_close(self) -> None:
        self.link.shut_down(socket.SHUT_WR)
        if self.is_stepping:
            self.process.send_signal(signal.SIGUSR1)

    def wait_until_closed(self) -> None:
        """Waits `timeout` for each environment. It reads bare bytes, since half a reply may be left over."""
        with contextlib.suppress(ConnectionError):
            while wait_awake(lambda seconds: self.link.wait(seconds) or self._has_died(), self._timeout):
                if self._has_died() or not os.read(self.link.connection.fileno(), 1 << 16):
                    return
            warn(f"{self._name} did not close within {self._timeout:g} s, and is killed.")

    def _has_died(self) -> bool:
        return self.process.poll() is not None

    def _death(self) -> TroupeError:
        how = ""
        with contextlib.suppress(subprocess.TimeoutExpired):  # It has only ended its stream.
            how = f" It {describe_exit(self.process.wait(_SECONDS_TO_EXIT))}."
        return TroupeError(f"the process that steps {self._name} died, with {self._which}.{how}")
