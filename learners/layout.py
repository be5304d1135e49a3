"""Each parameter group lives in one flat vector.

An optimiser step, a target update or a hand-over to actors is then one operation instead of one per array,
and the step compiles in about half the time.
"""

import math
from collections.abc import Mapping
from typing import Any, NewType

import jax
import jax.numpy as jnp
import numpy as np

from ..networks.network import STATE

# Both are by group. The learner stores and ships vectors; policies, losses and users see trees.
Vectors = NewType("Vectors", dict[str, Any])
Trees = NewType("Trees", dict[str, Any])


class Layout:
    """Where a group's arrays lie in its vector: weights first, then any network state."""

    def __init__(self, shapes: Any) -> None:
        self.is_network = isinstance(shapes, Mapping) and STATE in shapes
        self._shapes = jax.tree.leaves(shapes)
        self._structure: Any = jax.tree.structure(shapes)
        self.names = [
            jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(shapes)
        ]
        self._sizes = [math.prod(leaf.shape) for leaf in self._shapes]
        self.size = sum(self._sizes)
        state = jax.tree.leaves(shapes[STATE]) if self.is_network else []
        self.trained_size = self.size - sum(math.prod(leaf.shape) for leaf in state)

    def flatten(self, tree: Any, xp: Any = jnp) -> Any:
        return flatten_leaves(self._structure.flatten_up_to(tree), xp)

    def unflatten(self, vector: Any) -> Any:
        """A NumPy vector stays on the host."""
        if not self._sizes:
            return self._structure.unflatten([])
        parts: Any
        if isinstance(vector, np.ndarray):
            parts = np.split(vector, np.cumsum(self._sizes[:-1], dtype=int))
        else:
            # As a row, since a gradient joins the parts again. On a CPU, XLA joins rows by copying, but vectors in
            # a fused loop which can take half of an update's time.
            parts = jax.lax.split(vector[None], self._sizes, axis=1)
        pairs = zip(parts, self._shapes, strict=True)
        return self._structure.unflatten([part.astype(leaf.dtype).reshape(leaf.shape) for part, leaf in pairs])

    def difference(self, tree: Any) -> str | None:
        """The first array of `tree` that does not fit, in words."""
        own, theirs = dict(self.describe()), dict(Layout(jax.tree.map(np.asarray, tree)).describe())
        for name in own | theirs:
            if own.get(name) != theirs.get(name):
                return f"{name or 'it'} is {theirs.get(name, 'missing')}, and {own.get(name, 'none')} is needed"
        return None

    def describe(self) -> list[list[Any]]:
        """The name and shape of each array, in order."""
        return [[name, list(leaf.shape)] for name, leaf in zip(self.names, self._shapes, strict=True)]


def flatten_leaves(tree: Any, xp: Any = jnp) -> Any:
    parts = [xp.asarray(leaf, np.float32).reshape(-1) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate(parts) if parts else xp.zeros(0, np.float32)


def layouts_of(groups: Mapping[str, Any]) -> dict[str, Layout]:
    key = jax.eval_shape(jax.random.key, 0)
    return {name: Layout(jax.eval_shape(group.init, key)) for name, group in groups.items()}


def unflatten_all(layouts: Mapping[str, Layout], vectors: Vectors) -> Trees:
    return Trees({name: layouts[name].unflatten(vector) for name, vector in vectors.items()})
