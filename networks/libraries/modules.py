"""Tell a module's library, and call it as a Haiku function."""

from collections.abc import Callable
from typing import Any

from ...runtime.errors import TroupeError
from ..modes import is_training
from .bridge import Bridge, Foreign
from .equinox_modules import Equinox
from .flax_modules import NNX, Linen
from .untrained import module_bases, trusting_modules

_BY_BASE: dict[str, type[Foreign]] = {"flax.linen": Linen, "flax.nnx": NNX, "equinox": Equinox}


def is_module(network: object) -> bool:
    return _kind_of(network) is not None


def from_module(module: Any) -> Callable[..., Any]:
    """A function to call inside a `Network`, from a linen module or its class, or a class of NNX or Equinox.

    Each call makes a layer with weights of its own. It takes batches, and trains when its network does.
    """
    if (kind := _kind_of(module)) is None:
        raise TroupeError(f"from_module takes a module of Flax or Equinox, or its class, not {module!r:.60}.")
    foreign = kind(module)

    def call(*inputs: Any, **options: Any) -> Any:
        with trusting_modules():
            return Bridge(foreign)(is_training(), inputs, options)

    return call


def _kind_of(network: object) -> type[Foreign] | None:
    packages = module_bases(network if isinstance(network, type) else type(network))
    return next((kind for name, kind in _BY_BASE.items() if any(each.startswith(name) for each in packages)), None)
