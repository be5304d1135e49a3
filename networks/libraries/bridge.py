"""Let Haiku hold another library's weights and state. All that works with Haiku's then works with those."""

import abc
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError
from ..modes import has_bfloat16_products
from .products import call_with_bfloat16_products

_TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False, "inference": False}


class Arrays(NamedTuple):
    """Trees in the library's own form."""

    weights: Any
    state: Any


class Foreign(abc.ABC):
    """A library's way to make a module's arrays and to call it."""

    library: str

    def __init__(self, module: Any) -> None:
        self.module, self.name = module, getattr(module, "__name__", type(module).__name__)

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Arrays, Any]:
        """New arrays, and whatever else `apply` needs of the module."""

    @abc.abstractmethod
    def apply(
        self, arrays: Arrays, rest: Any, key: jax.Array | None, inputs: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """The outputs and the new state. It trains if there is a `key`."""


def check_arguments(kind: Any, form: str, *arguments: Any, **named: Any) -> None:
    if not inspect.isclass(kind):
        raise TroupeError(
            f"this {type(kind).__name__} has its weights already. Name its class, which is made as {form}."
        )
    try:
        inspect.signature(kind.__init__).bind(None, *arguments, **named)
    except TypeError as error:
        raise TroupeError(f"network {kind.__name__} cannot be made ({error}). Troupe makes it as {form}.") from None


def mode_arguments(call: Callable[..., Any], is_training: bool) -> dict[str, bool]:
    """For whichever of the usual flags it takes."""
    taken = inspect.signature(call).parameters
    return {flag: value == is_training for flag, value in _TRAINING_FLAGS.items() if flag in taken}


class Bridge(hk.Module):
    """Its parameters have the paths that the library gives them."""

    def __init__(self, foreign: Foreign) -> None:
        super().__init__(name=foreign.library)
        self._foreign = foreign

    def __call__(self, is_training: bool, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        arrays, rest = self._new(inputs, options)
        if not jax.tree.leaves(arrays.weights):
            raise TroupeError(f"network {self._foreign.name} has no trainable parameter, so it could never learn.")
        weights = _by_name(lambda name, leaf: hk.get_parameter(name, leaf.shape, leaf.dtype, _is(leaf)), arrays.weights)
        state = _by_name(_get_state, arrays.state)
        key = hk.next_rng_key() if is_training else None

        def apply() -> tuple[Any, dict[str, Any]]:
            """Returns only the state that has changed, so that the learner can tell constants from batch norm's."""
            before = _named_leaves(state)
            outputs, after = self._foreign.apply(Arrays(weights, state), rest, key, inputs, options)
            return outputs, {name: leaf for name, leaf in _named_leaves(after).items() if leaf is not before.get(name)}

        outputs, changed = call_with_bfloat16_products(apply) if has_bfloat16_products() else apply()
        if is_training:
            for name, leaf in changed.items():
                hk.set_state(name, leaf.astype(_held_type(leaf)))
        return outputs

    def _new(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Arrays, Any]:
        """Once Haiku holds the arrays, only their shapes are needed."""
        if hk.running_init():
            return self._foreign.init(hk.next_rng_key(), inputs, options)
        others = []

        def init(inputs: tuple[Any, ...]) -> Arrays:
            arrays, rest = self._foreign.init(jax.random.key(0), inputs, options)
            others.append(rest)
            return arrays

        return jax.eval_shape(init, inputs), others[0]


def _by_name(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), tree)


def _named_leaves(tree: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is(value: Any) -> Callable[[Any, Any], jax.Array]:
    return lambda _, dtype: jnp.asarray(value, dtype)


def _get_state(name: str, like: Any) -> jax.Array:
    return hk.get_state(name, like.shape, _held_type(like), _is(like)).astype(like.dtype)


def _held_type(leaf: Any) -> Any:
    """Targets copy whole numbers, but would blend a truth value."""
    return jnp.int32 if leaf.dtype == bool else leaf.dtype
