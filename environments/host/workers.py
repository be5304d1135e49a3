"""Steps slow environments in subprocesses. Each worker runs this module, and holds a `LocalPool`."""

import bisect
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from ...runtime.clocks import wait_awake
from ...runtime.errors import TroupeError, warn
from ...runtime.interrupts import releasing
from ...runtime.processes import end_child, start_module
from ...runtime.users_code import describe
from ...runtime.xla.process import CPU_ONLY
from ..specs.spaces import Nest, map_spaces, take_rows
from ..suites.sources import EnvironmentSource
from .calls import Call
from .pools import BadOutputError, LocalPool, Outcome

_LEAST_SECONDS_TO_START = 120.0


class WorkerPool:
    """Divides the environments into runs of consecutive ones, and gives each run to a worker."""

    steps_rows_alone = True

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int], workers: int, timeout: float) -> None:
        self.workers: list[_Worker] = []
        try:
            for rows in np.array_split(np.arange(len(seeds)), min(workers, len(seeds))):
                self.workers.append(_Worker(source.name, range(rows[0], rows[-1] + 1), timeout))
            for worker in self.workers:
                worker.send(source, [seeds[row] for row in worker.rows])
            self.spec, *_ = [worker.receive(_LEAST_SECONDS_TO_START) for worker in self.workers]
        except BaseException:
            self.close()
            raise

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        return self._join(self._ask("reset", indices, lambda part: seeds[part]))

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        replies = self._ask("step", indices, lambda part: take_rows(self.spec.action, actions, part))
        observations, *scalars, _, _ = zip(*replies, strict=True)
        info = [np.full((len(each.last), 1), np.nan) if each.info is None else each.info for each in replies]
        return Outcome(self._join(observations), *map(np.concatenate, (*scalars, info)))

    def call(self, call: Call) -> None:
        for worker in self.workers:
            worker.send("call", call)
        for worker in self.workers:
            worker.receive()

    def render(self) -> None:
        """Draws nothing: a video is made in the run's own process."""

    def close(self) -> None:
        """Has all workers close their environments at the same time, and then ends them."""
        workers, self.workers = self.workers, []
        with releasing(), contextlib.ExitStack() as ending:
            for worker in workers:
                ending.callback(end_child, worker.process)
                ending.callback(worker.connection.close)
            for worker in workers:
                worker.ask_to_close()
            for worker in workers:
                worker.wait_until_closed()

    def _ask(self, method: str, indices: Sequence[int], argument_for: Callable[[slice], Any]) -> list[Any]:
        """Calls a method of each worker that holds some of these environments, and returns their replies."""
        asked = []
        for worker in self.workers:
            part = slice(bisect.bisect_left(indices, worker.rows.start), bisect.bisect_left(indices, worker.rows.stop))
            if own := [index - worker.rows.start for index in indices[part]]:
                worker.is_stepping = True
                worker.send(method, own, argument_for(part))
                asked.append(worker)
        return [worker.receive() for worker in asked]

    def _join(self, observations: Sequence[Nest]) -> Nest:
        return map_spaces(lambda _, *parts: np.concatenate(parts), self.spec.observation, *observations)


class _Worker:
    """The run's handle on one worker process."""

    def __init__(self, name: str, rows: range, timeout: float) -> None:
        self._name, self.rows, self._timeout, self.is_stepping = name, rows, timeout, False
        self.connection, theirs = Pipe()
        with theirs:
            number = theirs.fileno()
            self.process = start_module(__name__, str(number), environment=CPU_ONLY, pass_fds=[number])

    def send(self, *message: Any) -> None:
        try:
            self.connection.send(message)
        except OSError:
            raise TroupeError(f"the process that steps {self._name} died.") from None

    def receive(self, least_seconds: float = 0.0) -> Any:
        try:
            if not wait_awake(self.connection.poll, timeout := max(self._timeout, least_seconds)):
                raise TroupeError(f"{self._name} did not answer for {timeout:g} s. If it is slow, raise env_timeout.")
            reply = self.connection.recv()
        except (EOFError, OSError):
            raise TroupeError(f"the process that steps {self._name} died.") from None
        self.is_stepping = False
        if isinstance(reply, BadOutputError):
            raise BadOutputError(self.rows[reply.args[0]], reply.args[1])
        if isinstance(reply, TroupeError):
            raise reply
        return reply

    def ask_to_close(self) -> None:
        _shut_down(self.connection, socket.SHUT_WR)
        if self.is_stepping:
            self.process.send_signal(signal.SIGUSR1)

    def wait_until_closed(self) -> None:
        """Waits `timeout` for each environment. It reads bare bytes, since half a reply may be left over."""
        with contextlib.suppress(ConnectionError):
            while wait_awake(lambda seconds: self.connection.poll(seconds) or self._has_died(), self._timeout):
                if self._has_died() or not os.read(self.connection.fileno(), 1 << 16):
                    return
            warn(f"{self._name} did not close within {self._timeout:g} s, and is killed.")

    def _has_died(self) -> bool:
        return self.process.poll() is not None


def _shut_down(connection: Connection, how: int) -> None:
    """Ends the stream. Closing would not, if a simulator's own processes have inherited it."""
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate, contextlib.suppress(OSError):
        duplicate.shutdown(how)


class _Abandoned(BaseException):
    """The run has stopped waiting for the step or reset that is under way."""


def _serve(connection: Connection) -> None:
    """Makes the environments, and answers the run until it ends the stream."""

    def tell(message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the run has ended, which the next `recv` shows
            connection.send(message)

    def abandon(*_: object) -> None:
        raise _Abandoned

    pool = None
    try:
        pool = LocalPool(*connection.recv())
        pool.after_each_close = lambda: tell("closed")  # which restarts the timeout
        try:
            signal.signal(signal.SIGUSR1, abandon)
            tell(pool.spec)
            while True:
                method, *arguments = connection.recv()
                tell(getattr(pool, method)(*arguments))
        finally:
            signal.signal(signal.SIGUSR1, lambda *_: None)
    except (EOFError, _Abandoned):
        pass
    except (TroupeError, BadOutputError) as error:
        tell(error)
    except (Exception, SystemExit) as error:
        tell(TroupeError(f"the environment failed in its subprocess: {describe(error)}"))
    try:
        if pool:
            pool.close()
    except Exception as error:
        warn(f"an environment could not be closed: {describe(error)}")


def _main(connection: Connection) -> None:
    # A scheduler signals every process, and the run decides how to stop. Unlike SIG_IGN, handlers are not
    # inherited by the processes that a simulator starts.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    _serve(connection)
    sys.stdout.flush()
    _shut_down(connection, socket.SHUT_RDWR)
    while True:  # the run ends this process, together with any that its environments left behind
        signal.pause()


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
