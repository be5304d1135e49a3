"""A run is a generator that yields before each round, so that a population's members can take turns on one thread."""

import contextlib
from collections.abc import Generator
from typing import TypeVar

Value = TypeVar("Value")
Turns = Generator[None, None, Value]


def to_the_end(turns: Turns[Value]) -> Value:
    with contextlib.closing(turns):
        while True:
            try:
                next(turns)
            except StopIteration as end:
                return end.value
