"""Ctrl-C and SIGTERM stop a run at its next consistent state, or by force if it does not get there."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_GRACE_SECONDS = 6.0


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int, message: str = "") -> None:
        super().__init__(message)
        self.number = number


class Interrupts:
    """Outside `deferred`, a signal raises `Interrupted` at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = self._is_patient = False
        self._previous: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel_timer()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """The first signal only sets `received`. A second one raises, and so does the end of a grace period."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """No grace period runs out in here: a large checkpoint may take longer. A second signal still raises."""
        self._cancel_timer()
        self._is_patient = True
        try:
            yield
        finally:
            self._is_patient = False

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _handle(self, number: int, _: object) -> None:
        if not self._deferring or self.received is not None:
            self._cancel_timer()
            raise Interrupted(self.received or number)
        self.received = number
        if self._is_patient:
            return
        self._timer = threading.Timer(_GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
        self._timer.daemon = True
        self._timer.start()
