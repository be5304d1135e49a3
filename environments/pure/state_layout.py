"""Stores an environment's state as plain arrays, which a scan can carry and a checkpoint can hold."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError

Leaves = tuple[jax.Array, ...]


class StateLayout:
    """Finds types that hold the state after a reset, `start`, and after any `step(state)`. Both give shapes.

    The types differ where a reset writes 0 for 0.0. Random keys are stored as their raw data.
    """

    def __init__(self, start: Any, step: Callable[[Any], Any], name: str) -> None:
        def widen(path: Any, old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if old.shape != new.shape:
                raise TroupeError(
                    f"{name}: the state must keep its shapes, but state{jax.tree_util.keystr(path)} is "
                    f"{old.shape} after reset and {new.shape} after step."
                )
            return jax.ShapeDtypeStruct(old.shape, old.dtype if _is_key(old) else jnp.result_type(old.dtype, new.dtype))

        structure: Any = jax.tree.structure(start)
        self.example, tried = jax.tree.map_with_path(widen, start, start), None
        while tried != jax.tree.leaves(self.example):
            tried, after = jax.tree.leaves(self.example), step(self.example)
            if structure != jax.tree.structure(after):
                raise TroupeError(
                    f"{name}: the state must keep its structure, but reset gives {structure} and "
                    f"step {jax.tree.structure(after)}."
                )
            self.example = jax.tree.map_with_path(widen, self.example, after)

    def pack(self, state: Any) -> Leaves:
        pairs = zip(map(jnp.asarray, jax.tree.leaves(state)), jax.tree.leaves(self.example), strict=True)
        return tuple(jax.random.key_data(leaf) if _is_key(like) else leaf.astype(like.dtype) for leaf, like in pairs)

    def unpack(self, leaves: Leaves) -> Any:
        """Rebuilds a state from the first of these arrays. Any further ones are the caller's own."""
        types, structure = jax.tree.flatten(self.example)
        pairs = zip(leaves, types, strict=False)
        parts = [jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf for leaf, like in pairs]
        return jax.tree.unflatten(structure, parts)

    def to_bytes(self, state: Any) -> jax.Array:
        leaves = [leaf.astype(jnp.uint8) if leaf.dtype == bool else leaf for leaf in self.pack(state)]
        return jnp.concatenate([jnp.ravel(jax.lax.bitcast_convert_type(leaf, jnp.uint8)) for leaf in leaves])

    def from_bytes(self, data: jax.Array) -> Any:
        def leaf(part: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            if like.dtype == bool:
                return part.reshape(like.shape) > 0
            width = (like.dtype.itemsize,) if like.dtype.itemsize > 1 else ()
            return jax.lax.bitcast_convert_type(part.reshape(*like.shape, *width), like.dtype)

        types = jax.eval_shape(self.pack, self.example)
        parts = jax.lax.split(data, [math.prod(like.shape) * like.dtype.itemsize for like in types])
        return self.unpack(tuple(map(leaf, parts, types)))


def with_fresh_keys(key: jax.Array, state: Any) -> Any:
    """Replaces the random keys in a state, so that a search from it cannot see what they will draw."""
    leaves, structure = jax.tree.flatten(state)
    for place, leaf in enumerate(leaves):
        if _is_key(leaf):
            leaves[place] = jax.random.split(jax.random.fold_in(key, place), leaf.shape)
    return jax.tree.unflatten(structure, leaves)


def _is_key(value: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
