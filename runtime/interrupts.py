"""Lets Ctrl-C, SIGTERM and a closed terminal stop a run at its next consistent state, or by force if it is stuck."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_GRACE_SECONDS = 5.0
_closing = 0  # how many blocks of `releasing` are open, on all threads


@contextlib.contextmanager
def releasing() -> Iterator[None]:
    """Marks the closing of an environment. That may take long, and is not cut short as a stuck step would be."""
    global _closing
    _closing += 1
    try:
        yield
    finally:
        _closing -= 1


def is_closing() -> bool:
    return _closing > 0


def release(thing: object) -> None:
    """Closes what a user's function has returned, if it can be closed. It may be anything, even a class."""
    if hasattr(thing, "close") and not isinstance(thing, type):
        with releasing():
            thing.close()


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int, message: str = "", is_urgent: bool = False) -> None:
        super().__init__(message)
        self.number, self.is_urgent = number, is_urgent  # urgent: the user will not wait for a save


class Interrupts:
    """Handles signals inside a `with` block. Outside `deferred`, the first signal raises `Interrupted` at once.

    After that only Ctrl-C has an effect, because schedulers and shells often send one SIGTERM along several paths.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = self._is_overdue = False
        self._patience = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            numbers = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
            self._their_hook, sys.unraisablehook = sys.unraisablehook, self._raise_again
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous:
            sys.unraisablehook = self._their_hook
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

    @contextlib.contextmanager
    def deferred(self, rescue: Callable[[], None] | None = None) -> Iterator[None]:
        """Inside this block a signal only sets `received`, and raises when a grace period is over.

        If the main thread is stuck in a library and has not seen the signal by then, another thread calls `rescue`.
        """
        if not self._previous:
            yield
            return
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        ended, theirs = threading.Event(), signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        watcher = threading.Thread(target=self._watch, args=(reader, theirs, ended, rescue), daemon=True)
        watcher.start()
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            ended.set()
            signal.set_wakeup_fd(theirs)
            with writer, contextlib.suppress(OSError):  # the watcher may have closed its end
                writer.shutdown(socket.SHUT_WR)  # a forked child would keep it open
            # The watcher refers to the run, and Python aborts if a daemon thread frees JAX's objects during its exit.
            watcher.join(_GRACE_SECONDS)

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """Holds the grace period open, so that an update or a save is not cut short. A second Ctrl-C still raises."""
        self._patience += 1
        try:
            yield
        finally:
            self._patience -= 1

    def force(self, number: int = signal.SIGTERM) -> None:
        """Ends the grace period now. Another thread may call this."""
        if self._previous and not self._is_patient:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    @property
    def _is_patient(self) -> bool:
        return self._patience > 0 or is_closing()

    def _handle(self, number: int, _: object) -> None:
        is_first, self.received = self.received is None, self.received or number
        is_overdue, self._is_overdue = self._is_overdue, False
        if number == signal.SIGINT and not (is_first or is_overdue):
            raise Interrupted(self.received, is_urgent=True)
        if not self._is_patient and (is_overdue or (is_first and not self._deferring)):
            self._deferring = False
            raise Interrupted(self.received)

    def _raise_again(self, lost: Any) -> None:
        """Repeats an interrupt that Python has dropped, as it does inside a destructor or a weakref's callback."""
        if isinstance(lost.exc_value, Interrupted):
            threading.Timer(0.01, self.force, [lost.exc_value.number]).start()
        else:
            self._their_hook(lost)

    def _watch(self, reader: socket.socket, theirs: int, ended: threading.Event, rescue: Any) -> None:
        with reader:
            while (number := reader.recv(1)) and number[0] not in self._previous:
                if theirs >= 0:  # an event loop's signal
                    os.write(theirs, number)
            while number and not ended.wait(_GRACE_SECONDS) and self._deferring:
                if rescue and self.received is None and not self._is_patient:
                    rescue()
                    rescue = None
                self.force(number[0])
