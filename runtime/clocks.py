"""Timeouts that do not run out while a scheduler has the job suspended."""

import threading
import time
from collections.abc import Callable

_SLICE_SECONDS = 1.0


class AwakeClock:
    """Seconds in which this process ran. Read it often: a gap between readings counts as `longest_gap` at most."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap, self._lock = longest_gap, threading.Lock()
        self._read_at, self._seconds = time.monotonic(), 0.0

    def now(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            self._seconds += min(self._read_at - before, self._longest_gap)
            return self._seconds


def wait_awake(wait: Callable[[float], bool], timeout: float) -> bool:
    """`wait(timeout)` in slices, so that a suspension uses up only one of them."""
    while timeout > _SLICE_SECONDS:
        if wait(_SLICE_SECONDS):
            return True
        timeout -= _SLICE_SECONDS
    return wait(timeout)
