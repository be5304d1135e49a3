"""How the network that is running computes: whether it is being trained, and in which type its products are."""

import contextlib
import contextvars
from collections.abc import Iterator

_training = contextvars.ContextVar("training", default=False)
_bfloat16_products = contextvars.ContextVar("bfloat16_products", default=False)


def is_training() -> bool:
    return _training.get()


def has_bfloat16_products() -> bool:
    return _bfloat16_products.get()


def training_mode(is_on: bool) -> contextlib.AbstractContextManager[None]:
    return _switched(_training, is_on)


def bfloat16_products() -> contextlib.AbstractContextManager[None]:
    return _switched(_bfloat16_products, True)


@contextlib.contextmanager
def _switched(mode: contextvars.ContextVar[bool], is_on: bool) -> Iterator[None]:
    token = mode.set(is_on)
    try:
        yield
    finally:
        mode.reset(token)
