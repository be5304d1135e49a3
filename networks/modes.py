"""Lets a `Network` tell its layers whether they train, and collect their features, without passing arguments."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

import jax

Value = TypeVar("Value")
TRAINING = ContextVar("training", default=False)
FEATURES = ContextVar[list[jax.Array] | None]("features", default=None)  # the outputs of torsos, while they are wanted


@contextlib.contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def note_features(features: jax.Array) -> jax.Array:
    """Offers a torso's output to `Network.features`, and returns it."""
    if (noted := FEATURES.get()) is not None:
        noted.append(features)
    return features
