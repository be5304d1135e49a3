"""Runs Troupe's pure functions one operation at a time, so that a user's `print` and `breakpoint` show values."""

import contextlib
import contextvars
import functools
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...networks.jax_internals import let_tracers_show_values

# A probe calls the user's code on blank inputs, only to check it or to learn the shapes of its results.
_mode = contextvars.ContextVar[Literal["compiled", "eager", "probe"]]("mode", default="compiled")
_jit_was_disabled = contextvars.ContextVar("jit_was_disabled", default=False)


def is_eager() -> bool:
    return _mode.get() != "compiled"


def is_probing() -> bool:
    return _mode.get() == "probe"


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the place of `jax.jit`. The function gets JAX's arrays, and its loops run in Python.

    JAX's own search for NaN is turned off, since it stops at harmless values too, such as a masked branch's.
    """

    @functools.wraps(function)
    def call(*inputs: Any) -> Any:
        let_tracers_show_values()
        with (
            _setting(
                _jit_was_disabled, _jit_was_disabled.get() if is_eager() else jax.config.values["jax_disable_jit"]
            ),
            _setting(_mode, "probe" if is_probing() else "eager"),
            jax.disable_jit(),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return function(*jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), inputs))

    return call


def kept_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a function compiled inside an eager one. A physics engine would otherwise take minutes for a step."""
    jitted = jax.jit(function)

    def call(*inputs: Any) -> Any:
        if not is_eager():
            return function(*inputs)
        with jax.disable_jit(_jit_was_disabled.get()):
            return jitted(*inputs)

    return call


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drops what the user's code prints, and passes over its breakpoints."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook


@contextlib.contextmanager
def probing() -> Iterator[None]:
    with _setting(_mode, "probe"), silenced():
        yield


def shapes_of(function: Callable[[], Any]) -> Any:
    """Does `jax.eval_shape`. In an eager call, the user's code may ask for values, so it gets real ones."""
    if not is_eager():
        return jax.eval_shape(function)
    with probing():
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), function())


def zeros_like(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
