"""Environment variables that are changed for a while, and then are as the caller had them."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def environment_variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set `values`, where None unsets. Whatever a library sets inside the block is undone too."""
    before = dict(os.environ)
    try:
        _assign(values)
        yield
    finally:
        _assign({name: before.get(name) for name in {*before, *os.environ} if before.get(name) != os.getenv(name)})


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
