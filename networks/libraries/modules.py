"""Recognises modules of Flax and Equinox, and calls them as Haiku functions."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError
from .bridge import Bridge
from .equinox_modules import Equinox
from .flax_modules import NNX, Linen

_BRIDGES: dict[str, type[Bridge]] = {"flax.linen": Linen, "flax.nnx": NNX, "equinox": Equinox}


def library_of(network: object) -> str | None:
    """Returns the package of a module or its class. That is imported already, or there could be no such module."""
    kind = network if isinstance(network, type) else type(network)
    return next((name for name in _BRIDGES if issubclass(kind, getattr(sys.modules.get(name), "Module", ()))), None)


def from_module(module: Any) -> Callable[..., Any]:
    """Returns a function to call inside a `Network`, from a linen module or its class, or a class of NNX or Equinox.

    Each call makes a layer with weights of its own. It takes batches, and trains when its network does.
    """
    if (library := library_of(module)) is None:
        raise TroupeError(f"from_module takes a module of Flax or Equinox, or its class, not {module!r:.60}.")
    return lambda *inputs, **options: _BRIDGES[library](module, library)(*inputs, **options)


@contextlib.contextmanager
def refusing_untrained_modules() -> Iterator[None]:
    """While Haiku initialises a network, refuses any module that is called with weights that Haiku does not hold.

    Neither NNX nor Equinox reports its calls, and a traced program shows such weights only as constants, which a
    network may rightly have. So this watches Python's own calls.
    """
    if not hk.running_init() or not _BRIDGES.keys() & sys.modules.keys():
        yield
        return
    arrays: list[tuple[Any, jax.Array]] = []

    def watch(frame: FrameType, *_: Any) -> None:
        module: Any = _called_object(frame)
        if module is not None and library_of(module):
            callers = (_called_object(each) for each, _ in traceback.walk_stack(frame.f_back))
            if not any(isinstance(each, Bridge) or library_of(each) for each in callers):
                leaves = jax.tree.leaves(module.variables if getattr(module, "scope", None) else module)
                arrays.extend((module, leaf) for leaf in leaves if isinstance(leaf, jax.Array))

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(before)
    held = set(map(id, jax.tree.leaves((hk.get_params(), hk.get_current_state()))))
    for module, array in arrays:
        if id(array) not in held and jnp.issubdtype(array.dtype, jnp.floating):
            raise TroupeError(
                f"the network calls {type(module).__name__}, a module of {library_of(module)}, whose weights would "
                "never be trained or saved. Call it through troupe.networks.from_module, or fill it with arrays from "
                "hk.get_parameter, or from hk.get_state to keep them fixed."
            )


def _called_object(frame: FrameType) -> object:
    return frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
