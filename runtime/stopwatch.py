"""Where a run's time goes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal

Work = Literal["environment", "acting", "replay", "updates", "program", "evaluation", "compiling"]


class _Current(threading.local):
    work: Work | None = None
    since = 0.0


class Stopwatch:
    """Adds up the seconds that threads spend on each kind of work. Work inside other work counts only as itself."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._current, self._lock = _Current(), threading.Lock()

    def switch(self, work: Work | None) -> Work | None:
        """This thread now does `work`, or nothing that counts. Return what it did before."""
        current, now = self._current, time.perf_counter()
        if before := current.work:
            with self._lock:
                self._seconds[before] = self._seconds.get(before, 0.0) + now - current.since
        current.work, current.since = work, now
        return before

    @contextlib.contextmanager
    def timing(self, work: Work | None) -> Iterator[None]:
        before = self.switch(work)
        try:
            yield
        finally:
            self.switch(before)

    def read(self) -> dict[str, float]:
        with self._lock:
            return dict(self._seconds)
