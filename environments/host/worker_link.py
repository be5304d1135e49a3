"""The connection between a run and one of its workers. The usual message is one byte, and the rest are pickled."""

import contextlib
import os
import select
import socket
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ...runtime.clocks import wait_awake

STEP, RESET, DONE = b"s", b"r", b"d"  # The arguments and results of these are in the shared batch.
_PICKLED = b"p"
_SECONDS_TO_SPIN = 0.0005


class Link:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._number, self._poller = connection, connection.fileno(), select.poll()
        self._poller.register(self._number, select.POLLIN)

    def send(self, message: Any) -> None:
        if isinstance(message, bytes):
            os.write(self._number, message)
        else:
            pickled = ForkingPickler.dumps(message)  # This comes first, so that a failure leaves the stream whole.
            os.write(self._number, _PICKLED)
            self.connection.send_bytes(pickled)

    def receive(self) -> Any:
        """Waits for the next message, and raises `EOFError` if the other side has ended the stream."""
        if not (byte := os.read(self._number, 1)):
            raise EOFError
        return self.connection.recv() if byte == _PICKLED else byte

    def spin(self) -> None:
        """Returns when a message has come, or after a moment. A core that has gone to sleep is slow to wake."""
        until = time.perf_counter() + _SECONDS_TO_SPIN
        while not self._poller.poll(0) and time.perf_counter() < until:
            os.sched_yield()

    def wait(self, timeout: float) -> bool:
        """Returns whether a message, or the end of the stream, has come within this many seconds."""
        return wait_awake(self._poll, timeout)

    def shut_down(self, how: int) -> None:
        """Ends the stream. Closing would not, if a simulator's own processes have inherited it."""
        with socket.socket(fileno=os.dup(self._number)) as duplicate, contextlib.suppress(OSError):
            duplicate.shutdown(how)

    def _poll(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))
