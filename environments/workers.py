"""Slow environments, stepped in subprocesses. Running this module is the worker."""

import contextlib
import socket
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ..runtime.errors import TroupeError
from ..runtime.processes import end_child, start_module
from .pools import BadOutputError, LocalPool, Outcome
from .spaces import EnvironmentSpec, Nest, map_spaces
from .suites import EnvironmentSource


class WorkerPool:
    """Worker w holds environments w, w + workers, w + 2 * workers, ..."""

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int], workers: int, timeout: float) -> None:
        self._name, self._timeout, self._workers = source.name, timeout, min(workers, len(seeds))
        self._children, self._connections = [], []
        try:
            for worker in range(self._workers):
                ours, theirs = socket.socketpair()
                with theirs:
                    self._children.append(start_module(__name__, str(theirs.fileno()), pass_fds=[theirs.fileno()]))
                self._connections.append(Connection(ours.detach()))
                self._send(worker, (source, seeds[worker :: self._workers]))
            specs = [self._receive(worker, max(timeout, 120)) for worker in range(self._workers)]
        except BaseException:
            self.close()
            raise
        self.spec: EnvironmentSpec = specs[0]

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        replies, order = self._ask("reset", indices, lambda rows: [seeds[row] for row in rows])
        return self._join(replies, order)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        replies, order = self._ask(
            "step", indices, lambda rows: map_spaces(lambda _, batch: batch[rows], self.spec.action, actions)
        )
        observations, *scalars = zip(*replies, strict=True)
        return Outcome(self._join(observations, order), *(np.concatenate(parts)[order] for parts in scalars))

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for child in self._children:
            end_child(child)

    def _ask(self, method: str, indices: Sequence[int], argument_for: Any) -> tuple[list[Any], np.ndarray]:
        local, owner = np.divmod(indices, self._workers)
        rows = {int(worker): np.flatnonzero(owner == worker) for worker in np.unique(owner)}
        for worker, own in rows.items():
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
            if not self._connections[worker].poll(timeout):
                raise TroupeError(f"{self._name} did not answer for {timeout:g} s. If it is slow, raise env_timeout.")
            reply = self._connections[worker].recv()
        except (EOFError, OSError):
            raise TroupeError(f"the process that steps {self._name} died.") from None
        if isinstance(reply, BadOutputError):
            raise BadOutputError(reply.args[0] * self._workers + worker, reply.args[1])
        if isinstance(reply, TroupeError):
            raise reply
        return reply


def _serve(connection: Connection) -> None:
    try:
        pool = LocalPool(*connection.recv())
        connection.send(pool.spec)
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(pool, method)(*arguments))
    except (EOFError, ConnectionError):
        return
    except (TroupeError, BadOutputError) as error:
        connection.send(error)
    except Exception:
        connection.send(TroupeError(f"the environment failed in its subprocess:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # another worker has failed first, and the run has ended
        _serve(Connection(int(sys.argv[1])))
