"""Joins small arrays into one buffer, since passing an array to compiled code costs as much as computing a layer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MOST_ENTRIES = 1024  # Copying a larger array would cost more than passing it.
_WORD = np.dtype(np.uint32)


class _Part(NamedTuple):
    """Says where one array lies in the buffer."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # in bytes


class Bundle:
    """Converts between trees like `like` and lists of arrays, in which all small arrays of 32 bits are one buffer.

    The buffer comes first, and the other arrays follow as they are. `joins` is false for the parts of the tree that are
    to stay out of it, because they may be on an accelerator already.
    """

    def __init__(self, like: Any, joins: Any = True) -> None:
        self._structure: Any = jax.tree.structure(like)
        self._parts: list[_Part | None] = []
        offset = 0
        for leaf, may_join in zip(*map(jax.tree.leaves, (like, jax.tree.broadcast(joins, like))), strict=True):
            dtype, size = jax.dtypes.canonicalize_dtype(leaf.dtype), math.prod(leaf.shape)
            is_joined = may_join and 0 < size <= _MOST_ENTRIES and dtype.itemsize == _WORD.itemsize
            self._parts.append(_Part(leaf.shape, dtype, offset) if is_joined else None)
            offset += size * _WORD.itemsize * is_joined

    def join_on_host(self, tree: Any) -> list[Any]:
        small, large = [], []
        for part, leaf in zip(self._parts, self._structure.flatten_up_to(tree), strict=True):
            if part:
                small.append(np.asarray(leaf, part.dtype).tobytes())
            else:
                large.append(leaf)
        return [np.frombuffer(b"".join(small), _WORD), *large]

    def split_on_host(self, arrays: Sequence[jax.Array]) -> Any:
        """Returns a tree of NumPy arrays that cannot be written to."""
        buffer, *large = map(np.asarray, arrays)
        data = buffer.tobytes()  # so that the device's buffer is free for the next call
        leaves = [np.ndarray(part[0], part[1], data, part[2]) if part else large.pop(0) for part in self._parts]
        return self._structure.unflatten(leaves)

    def join_traced(self, tree: Any) -> list[jax.Array]:
        pairs = list(zip(self._parts, self._structure.flatten_up_to(tree), strict=True))
        words = [jax.lax.bitcast_convert_type(leaf, _WORD).ravel() for part, leaf in pairs if part]
        return [jnp.concatenate([np.zeros(0, _WORD), *words]), *(leaf for part, leaf in pairs if not part)]

    def split_traced(self, arrays: Sequence[jax.Array]) -> Any:
        buffer, *large = arrays

        def cut(part: _Part) -> jax.Array:
            start = part.offset // _WORD.itemsize
            words = jax.lax.slice(buffer, [start], [start + math.prod(part.shape)])
            return jax.lax.reshape(jax.lax.bitcast_convert_type(words, part.dtype), part.shape)

        return self._structure.unflatten([cut(part) if part else large.pop(0) for part in self._parts])
