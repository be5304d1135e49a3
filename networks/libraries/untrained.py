"""Refuse modules of Flax and Equinox whose weights Haiku does not hold, since nothing would ever train them."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError

_LIBRARIES = {"flax": "Flax", "equinox": "Equinox"}
_is_trusted = contextvars.ContextVar("is_trusted", default=False)


@contextlib.contextmanager
def trusting_modules() -> Iterator[None]:
    """Inside `refusing_untrained_modules`: the weights of what is called here are known to be held."""
    token = _is_trusted.set(True)
    try:
        yield
    finally:
        _is_trusted.reset(token)


@contextlib.contextmanager
def refusing_untrained_modules() -> Iterator[None]:
    """Inside a Haiku transform. Such a module is a plain Python object, so only the calls themselves show it."""
    if not hk.running_init() or not _LIBRARIES.keys() & sys.modules.keys():
        yield
        return
    weights: list[tuple[type, jax.Array]] = []
    outermost: list[FrameType] = []

    def watch_call(frame: FrameType, *_: Any) -> Any:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if outermost or _is_trusted.get() or not _library_of(type(module)):
            return None
        leaves = jax.tree.leaves(module.variables if getattr(module, "scope", None) else module)  # type: ignore[union-attr]
        weights.extend((type(module), leaf) for leaf in leaves if _is_float_array(leaf))
        outermost.append(frame)
        return watch_return

    def watch_return(_frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "return":
            outermost.clear()
        return watch_return

    before = sys.gettrace()
    sys.settrace(watch_call)
    try:
        yield
    finally:
        sys.settrace(before)
    held = {id(leaf) for leaf in jax.tree.leaves((hk.get_params(), hk.get_current_state()))}
    if kind := next((kind for kind, leaf in weights if id(leaf) not in held), None):
        raise TroupeError(
            f"the network calls {kind.__name__}, a module of {_library_of(kind)}, whose weights would never be "
            "trained or saved. Call it through troupe.networks.from_module, or fill it with arrays from "
            "hk.get_parameter, or from hk.get_state to keep them fixed."
        )


def module_bases(kind: type) -> list[str]:
    """Where its bases named `Module` are defined. That tells a library without importing it."""
    return [base.__module__ for base in kind.__mro__ if base.__name__ == "Module"]


def _library_of(kind: type) -> str | None:
    packages = (each.partition(".")[0] for each in module_bases(kind))
    return next((_LIBRARIES[package] for package in packages if package in _LIBRARIES), None)


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
