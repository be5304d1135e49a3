"""Slow environments, stepped in subprocesses. Running this module is the worker."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ...runtime.clocks import wait_awake
from ...runtime.closing import releasing
from ...runtime.errors import TroupeError, warn
from ...runtime.processes import end_child, start_module
from ...runtime.users_code import describe
from ...runtime.xla.process import CPU_ONLY
from ..specs.spaces import Nest, map_spaces
from ..specs.spec import EnvironmentSpec
from ..suites.sources import EnvironmentSource
from .calls import Call
from .pools import BadOutputError, LocalPool, Outcome

_SHORTEST_START = 120.0


class WorkerPool:
    """Worker w holds environments w, w + workers, w + 2 * workers, ..."""

    steps_rows_alone = True

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int], workers: int, timeout: float) -> None:
        self._name, self._timeout, self._workers = source.name, timeout, min(workers, len(seeds))
        self._children: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._stepping: set[int] = set()
        try:
            for _ in range(self._workers):
                ours, theirs = socket.socketpair()
                with theirs:
                    self._children.append(
                        start_module(__name__, str(theirs.fileno()), environment=CPU_ONLY, pass_fds=[theirs.fileno()])
                    )
                self._connections.append(Connection(ours.detach()))
            starting = list(range(self._workers))
            if source.reading.spec is None:  # the first worker settles it for all
                self._send(starting.pop(0), (source, seeds[:: self._workers]))
                reading = dataclasses.replace(source.reading, spec=self._receive(0, max(timeout, _SHORTEST_START)))
                source = dataclasses.replace(source, reading=reading)
            for worker in starting:
                self._send(worker, (source, seeds[worker :: self._workers]))
            for worker in starting:
                self._receive(worker, max(timeout, _SHORTEST_START))
        except BaseException:
            self.close()
            raise
        assert source.reading.spec
        self.spec: EnvironmentSpec = source.reading.spec

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        replies, order = self._ask("reset", indices, lambda rows: [seeds[row] for row in rows])
        return self._join(replies, order)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        replies, order = self._ask(
            "step", indices, lambda rows: map_spaces(lambda _, batch: batch[rows], self.spec.action, actions)
        )
        filled = [
            reply._replace(info=np.full((len(reply.last), 1), np.nan)) if reply.info is None else reply
            for reply in replies
        ]
        observations, *scalars = zip(*filled, strict=True)
        return Outcome(self._join(observations, order), *(np.concatenate(parts)[order] for parts in scalars))

    def call(self, call: Call) -> None:
        for worker in range(self._workers):
            self._send(worker, ("call", call))
        for worker in range(self._workers):
            self._receive(worker, self._timeout)

    def render(self) -> None:
        """Frames are only drawn in the run's own process."""

    def close(self) -> None:
        """All workers close their environments at once. Each environment has the pool's timeout for that."""
        with releasing():
            try:
                for connection in self._connections:
                    _shut_down(connection, socket.SHUT_WR)
                for worker in self._stepping:
                    self._children[worker].send_signal(signal.SIGUSR1)
                for child, connection in zip(self._children, self._connections, strict=False):
                    self._wait_until_closed(child, connection)
            finally:
                while self._connections:
                    self._connections.pop().close()
                for child in self._children:
                    end_child(child)

    def _wait_until_closed(self, child: subprocess.Popen[bytes], connection: Connection) -> None:
        """It reads bare bytes, since an interrupted call may have left half a reply."""
        heard_at = time.monotonic()
        while child.poll() is None:
            if connection.poll(0.1):
                with contextlib.suppress(ConnectionError):
                    if os.read(connection.fileno(), 1 << 16):
                        heard_at = time.monotonic()
                        continue
                return
            if time.monotonic() - heard_at > self._timeout:
                warn(f"{self._name} did not close within {self._timeout:g} s, and is killed.")
                return

    def _ask(self, method: str, indices: Sequence[int], argument_for: Any) -> tuple[list[Any], np.ndarray]:
        local, owner = np.divmod(indices, self._workers)
        rows = {int(worker): np.flatnonzero(owner == worker) for worker in np.unique(owner)}
        for worker, own in rows.items():
            self._stepping.add(worker)
            self._send(worker, (method, local[own].tolist(), argument_for(own)))
        replies = [self._receive(worker, self._timeout) for worker in rows]
        return replies, np.argsort(np.concatenate(list(rows.values())))

    def _join(self, observations: Sequence[Nest], order: np.ndarray) -> Nest:
        return map_spaces(lambda _, *parts: np.concatenate(parts)[order], self.spec.observation, *observations)

    def _send(self, worker: int, message: Any) -> None:
        try:
            self._connections[worker].send(message)
        except OSError:
            raise TroupeError(f"the process that steps {self._name} died.") from None

    def _receive(self, worker: int, timeout: float) -> Any:
        try:
            if not wait_awake(self._connections[worker].poll, timeout):
                raise TroupeError(f"{self._name} did not answer for {timeout:g} s. If it is slow, raise env_timeout.")
            reply = self._connections[worker].recv()
        except (EOFError, OSError):
            raise TroupeError(f"the process that steps {self._name} died.") from None
        self._stepping.discard(worker)
        if isinstance(reply, BadOutputError):
            raise BadOutputError(reply.args[0] * self._workers + worker, reply.args[1])
        if isinstance(reply, TroupeError):
            raise reply
        return reply


def _shut_down(connection: Connection, how: int) -> None:
    """Unlike closing, this ends the stream even if a simulator's own processes have inherited it."""
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate, contextlib.suppress(OSError):
        duplicate.shutdown(how)


class _Abandoned(BaseException):
    """The pool has stopped waiting for the step or reset that is under way."""


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._is_serving = connection, False
        # A scheduler signals every process, and the run decides how to stop. Unlike SIG_IGN, handlers are not
        # inherited by the processes that a simulator starts.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGUSR1, self._abandon)

    def run(self) -> None:
        pool = None
        try:
            pool = LocalPool(*self._connection.recv())
            pool.after_each_close = lambda: self._tell("closed")  # which restarts the timeout
            self._serve(pool)
        except (EOFError, _Abandoned):
            pass
        except (TroupeError, BadOutputError) as error:
            self._tell(error)
        except (Exception, SystemExit) as error:
            self._tell(TroupeError(f"the environment failed in its subprocess: {describe(error)}"))
        try:
            if pool:
                pool.close()
        except Exception as error:
            warn(f"an environment could not be closed: {describe(error)}")

    def _serve(self, pool: LocalPool) -> None:
        self._is_serving = True
        try:
            self._tell(pool.spec)
            while True:
                method, *arguments = self._connection.recv()
                self._tell(getattr(pool, method)(*arguments))
        finally:
            self._is_serving = False

    def _tell(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the run has ended, which the next `recv` shows
            self._connection.send(message)

    def _abandon(self, *_: object) -> None:
        if self._is_serving:
            self._is_serving = False
            raise _Abandoned


def _main(descriptor: int) -> None:
    connection = Connection(descriptor)
    _Worker(connection).run()
    sys.stdout.flush()
    _shut_down(connection, socket.SHUT_RDWR)
    while True:  # the pool ends this process, together with any that its environments left behind
        signal.pause()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
