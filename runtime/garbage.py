"""Python's garbage collector, which by default takes a quarter of the time to import and trace."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLDS = (50_000, 20, 100)


def collect_rarely() -> None:
    gc.set_threshold(*_THRESHOLDS)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a library call, which leaves its caller's thresholds as they were."""
    before = gc.get_threshold()
    if not 0 < before[0] < _THRESHOLDS[0]:
        yield
        return
    collect_rarely()
    try:
        yield
    finally:
        gc.set_threshold(*before)
