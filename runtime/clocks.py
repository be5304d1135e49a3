"""Measures time: for timeouts that pause while a scheduler suspends the job, and for where a run's time goes."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

Work = Literal["environment", "acting", "replay", "updates", "program", "evaluation", "compiling"]
_SLICE_SECONDS = 1.0


class AwakeClock:
    """Counts the seconds in which this process ran. Read it often, since a gap counts as `longest_gap` at most."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap, self._lock = longest_gap, threading.Lock()
        self._read_at, self._seconds = time.monotonic(), 0.0

    def now(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            self._seconds += min(self._read_at - before, self._longest_gap)
            return self._seconds


def wait_awake(wait: Callable[[float], bool], timeout: float) -> bool:
    """Calls `wait` for `timeout` seconds in short slices, so that a suspension uses up only one slice."""
    while timeout > _SLICE_SECONDS:
        if wait(_SLICE_SECONDS):
            return True
        timeout -= _SLICE_SECONDS
    return wait(timeout)


class Stopwatch:
    """Adds up the seconds that threads spend on each kind of work. Work inside other work counts only as itself."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._thread, self._lock = threading.local(), threading.Lock()

    def switch(self, work: Work | None) -> Work | None:
        """Counts this thread's time as `work` from now on, or not at all, and returns its previous work."""
        (before, since), now = getattr(self._thread, "doing", (None, 0.0)), time.perf_counter()
        if before:
            with self._lock:
                self._seconds[before] += now - since
        self._thread.doing = work, now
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
