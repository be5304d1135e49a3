"""Lets Haiku hold another library's weights and state, so that all that works with Haiku's works with those."""

import abc
import inspect
import sys
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError
from ..modes import TRAINING

_TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False, "inference": False}


class Bridge(hk.Module):
    """Holds a `module` of the package `library`. Its parameters have the paths that the library gives them."""

    def __init__(self, module: Any, library: str) -> None:
        super().__init__(name=library.rpartition(".")[2])
        self.module, self.library = module, sys.modules[library]
        self.label = getattr(module, "__name__", type(module).__name__)
        self.structure: Any = None  # what `init` finds out for `apply`, apart from the arrays

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """Returns new weights and state, as trees in the library's own form."""

    @abc.abstractmethod
    def apply(self, weights: Any, state: Any, key: jax.Array | None, inputs: Any, options: dict[str, Any]) -> Any:
        """Returns the outputs and the new state. The module trains if there is a `key`."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if hk.running_init():
            weights, state = self.init(hk.next_rng_key(), inputs, options)
        else:  # Haiku holds the arrays, so only their shapes are needed.
            weights, state = jax.eval_shape(lambda inputs: self.init(jax.random.key(0), inputs, options), inputs)
        if not jax.tree.leaves(weights):
            raise TroupeError(f"network {self.label} has no trainable parameter, so it could never learn.")
        weights, state = jax.tree.map_with_path(_get_parameter, weights), jax.tree.map_with_path(_get_state, state)
        key = hk.next_rng_key() if TRAINING.get() else None
        before = _named_leaves(state)
        outputs, after = self.apply(weights, state, key, inputs, options)
        if key is not None:
            for name, leaf in _named_leaves(after).items():
                if leaf is not before.get(name):  # so that the learner can tell constants from batch norm's state
                    hk.set_state(name, leaf.astype(_stored_type(leaf)))
        return outputs

    def check_constructor(self, form: str, *arguments: Any, **named: Any) -> None:
        if not inspect.isclass(self.module):
            raise TroupeError(f"this {self.label} has its weights already. Name its class, which is made as {form}.")
        try:
            inspect.signature(self.module.__init__).bind(None, *arguments, **named)
        except TypeError as error:
            raise TroupeError(f"network {self.label} cannot be made ({error}). Troupe makes it as {form}.") from None


def mode_arguments(call: Callable[..., Any], is_training: bool) -> dict[str, bool]:
    """Returns a value for each of the usual flags of training that `call` takes."""
    taken = inspect.signature(call).parameters
    return {flag: value == is_training for flag, value in _TRAINING_FLAGS.items() if flag in taken}


def _get_parameter(path: Any, start: Any) -> jax.Array:
    return hk.get_parameter(_name(path), start.shape, start.dtype, lambda _, dtype: jnp.asarray(start, dtype))


def _get_state(path: Any, start: Any) -> jax.Array:
    stored = hk.get_state(_name(path), start.shape, _stored_type(start), lambda _, dtype: jnp.asarray(start, dtype))
    return stored.astype(start.dtype)


def _stored_type(leaf: Any) -> Any:
    """Target networks copy integers, but would blend booleans."""
    return jnp.int32 if leaf.dtype == bool else leaf.dtype


def _named_leaves(tree: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
