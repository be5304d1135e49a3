"""The program of a worker process, which steps a `LocalPool` at its run's orders."""

import contextlib
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import IO, Any

from ...runtime.errors import TroupeError, warn
from ...runtime.users_code import describe
from .calls import Call
from .pools import BadOutputError, LocalPool
from .shared_batch import Rows, SharedBatch
from .worker_link import DONE, RESET, Link


class _Abandoned(BaseException):
    """The run has stopped waiting for the step or reset that is under way."""


def _serve(link: Link, memory: IO[bytes]) -> None:
    """Makes the environments, and answers the run until it ends the stream."""

    def tell(message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # The run has ended, which the next `receive` shows.
            link.send(message)

    def abandon(*_: object) -> None:
        raise _Abandoned

    pool = None
    try:
        source, seeds, first_row, count = link.receive()
        pool = LocalPool(source, seeds)
        pool.after_each_close = lambda: tell(DONE)  # which restarts the timeout
        batch = SharedBatch(memory, pool.spec, count, source.reading.info)
        try:
            signal.signal(signal.SIGUSR1, abandon)
            tell(pool.spec)
            while True:
                link.spin()
                _follow(link.receive(), pool, batch, slice(first_row, first_row + len(seeds)))
                tell(DONE)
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


def _follow(order: bytes | Call, pool: LocalPool, batch: SharedBatch, own: slice) -> None:
    """Carries out one order, for those of the worker's `own` rows that the run has marked."""
    if isinstance(order, Call):
        return pool.call(order)
    indices = batch.is_asked[own].nonzero()[0].tolist()
    rows: Rows = own if len(indices) == len(pool.environments) else [own.start + index for index in indices]
    if order == RESET:
        batch.write_observations(rows, pool.reset(indices, batch.seeds[rows].tolist()))
    else:
        batch.write_outcome(rows, pool.step(indices, batch.read_actions(rows)))


def _main(link: Link, memory: IO[bytes]) -> None:
    # A scheduler signals every process, and the run decides how to stop. Unlike SIG_IGN, handlers are not
    # inherited by the processes that a simulator starts.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    _serve(link, memory)
    sys.stdout.flush()
    link.shut_down(socket.SHUT_RDWR)
    while True:  # The run ends this process, together with any that its environments left behind.
        signal.pause()


if __name__ == "__main__":
    with open(int(sys.argv[2]), "r+b") as file:
        _main(Link(Connection(int(sys.argv[1]))), file)
