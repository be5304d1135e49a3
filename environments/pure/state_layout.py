"""A pure environment's state as plain arrays whose types never change."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError

Leaves = tuple[jax.Array, ...]


class Timed(NamedTuple):
    state: Any
    time: Any  # None unless Troupe keeps the time limit


class StateLayout:
    """Keys become their raw data, which a checkpoint can hold."""

    def __init__(self, shapes: Timed) -> None:
        leaves, structure = jax.tree.flatten(shapes)
        self._structure: Any = structure
        self._types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in leaves]

    @property
    def example(self) -> Timed:
        return jax.tree.unflatten(self._structure, self._types)

    def widen(self, after: Timed, name: str) -> bool:
        """Take on types that can also hold the state after a step. Return whether any changed."""
        before = self.example
        if self._structure != jax.tree.structure(after):
            raise TroupeError(
                f"{name}: the state must keep its structure, but reset gives {jax.tree.structure(before.state)} and "
                f"step {jax.tree.structure(after.state)}."
            )
        widened = []
        for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
            if old.shape != new.shape:
                raise TroupeError(
                    f"{name}: the state must keep its shapes, but state{jax.tree_util.keystr(path[1:])} is "
                    f"{old.shape} after reset and {new.shape} after step."
                )
            dtype = old.dtype if _is_key(old) else jnp.result_type(old.dtype, new.dtype)
            widened.append(jax.ShapeDtypeStruct(old.shape, dtype))
        has_changed, self._types = widened != self._types, widened
        return has_changed

    def pack(self, state: Timed) -> Leaves:
        pairs = zip(jax.tree.leaves(state), self._types, strict=True)
        return tuple(jax.random.key_data(leaf) if _is_key(like) else leaf.astype(like.dtype) for leaf, like in pairs)

    def unpack(self, leaves: Leaves) -> Timed:
        pairs = zip(leaves, self._types, strict=True)
        parts = [jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf for leaf, like in pairs]
        return jax.tree.unflatten(self._structure, parts)


def with_fresh_keys(key: jax.Array, state: Any) -> Any:
    """Replaces the random keys in a state, so that a search from it cannot see what they will draw."""
    leaves, structure = jax.tree.flatten(state)
    for place, leaf in enumerate(leaves):
        if _is_key(leaf):
            leaves[place] = jax.random.split(jax.random.fold_in(key, place), leaf.shape)
    return jax.tree.unflatten(structure, leaves)


def _is_key(value: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
