"""Releasing what an environment holds may take long, and is not cut short as a stuck step would be."""

import contextlib
from collections.abc import Iterator

_depth = 0


@contextlib.contextmanager
def releasing() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_closing() -> bool:
    return _depth > 0


def release(thing: object) -> None:
    """Close what a user's function has made, if it can be closed. It may be anything, a class too."""
    if hasattr(thing, "close") and not isinstance(thing, type):
        with releasing():
            thing.close()
