"""Whether the network that is running is being trained."""

import contextlib
import contextvars
from collections.abc import Iterator

_training = contextvars.ContextVar("training", default=False)


def is_training() -> bool:
    return _training.get()


@contextlib.contextmanager
def training_mode(is_on: bool) -> Iterator[None]:
    token = _training.set(is_on)
    try:
        yield
    finally:
        _training.reset(token)
