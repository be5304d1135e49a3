"""The three forms of a parameter group: the tree that users see, the learner's two trees, and one flat vector."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NewType

import jax
import jax.numpy as jnp
import numpy as np

from ..networks.network import STATE

# Both are by group. Vectors are for sending and storing; policies, losses and users see trees.
Vectors = NewType("Vectors", dict[str, Any])
Trees = NewType("Trees", dict[str, Any])


class Variables(NamedTuple):
    """A group as the learner holds it. Its arrays are float32, but for whole numbers in `state`, which stay exact."""

    weights: Any  # what an optimiser changes
    state: Any  # a network's, such as batch norm's; or all of a group that no optimiser trains


class Layout:
    """Converts one group between its forms. In its vector, weights come before state."""

    def __init__(self, shapes: Any, is_trained: bool = True) -> None:
        self.is_network, self._is_trained = isinstance(shapes, Mapping) and STATE in shapes, is_trained
        self.shapes = shapes
        self._structure: Any = jax.tree.structure(shapes)
        self.size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
        weights, state = self._parts(shapes)
        self.held = Variables(
            jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, np.float32), weights),
            jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype if is_whole(leaf) else np.float32), state
            ),
        )

    def split(self, tree: Any) -> Variables:
        return _arranged(self._structure.flatten_up_to(tree), self.held)

    def join(self, variables: Variables) -> Any:
        return _arranged(jax.tree.leaves(variables), self.shapes)

    def flatten(self, tree: Any, xp: Any = jnp, dtype: Any = np.float32) -> Any:
        return flatten_leaves(self._structure.flatten_up_to(tree), xp, dtype)

    def unflatten(self, vector: Any) -> Any:
        return unflatten_leaves(vector, self.shapes)

    def difference(self, tree: Any) -> str | None:
        """The first array of `tree` that does not fit, in words."""
        own, theirs = dict(self.describe()), dict(Layout(jax.tree.map(np.asarray, tree)).describe())
        for name in own | theirs:
            if own.get(name) != theirs.get(name):
                return f"{name or 'it'} is {theirs.get(name, 'missing')}, and {own.get(name, 'none')} is needed"
        return None

    def describe(self) -> list[list[Any]]:
        """The name and shape of each array, in order."""
        return [
            [jax.tree_util.keystr(path, simple=True, separator="/"), list(leaf.shape)]
            for path, leaf in jax.tree.leaves_with_path(self.shapes)
        ]

    def _parts(self, tree: Any) -> tuple[Any, Any]:
        if not self._is_trained:
            return (), tree
        return ({name: tree[name] for name in tree if name != STATE}, tree[STATE]) if self.is_network else (tree, ())


def is_whole(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def flatten_leaves(tree: Any, xp: Any = jnp, dtype: Any = np.float32) -> Any:
    # As rows: on a CPU, XLA joins those by copying, but vectors in a fused loop that can take half of an update's time.
    rows = [xp.asarray(leaf, dtype).reshape(1, -1) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate(rows, axis=1)[0] if rows else xp.zeros(0, dtype)


def unflatten_leaves(vector: Any, like: Any) -> Any:
    """A NumPy vector stays on the host."""
    sizes = [math.prod(leaf.shape) for leaf in jax.tree.leaves(like)]
    if isinstance(vector, np.ndarray):
        return _arranged(np.split(vector, np.cumsum(sizes, dtype=int))[:-1], like)
    return _arranged(jax.lax.split(vector, sizes) if sizes else [], like)


def layouts_of(groups: Mapping[str, Any], trained: Any = None) -> dict[str, Layout]:
    """`trained` has the names of the groups that an optimiser trains; by default all."""
    key, trained = jax.eval_shape(jax.random.key, 0), groups if trained is None else trained
    return {name: Layout(jax.eval_shape(group.init, key), name in trained) for name, group in groups.items()}


def unflatten_all(layouts: Mapping[str, Layout], vectors: Vectors) -> Trees:
    return Trees({name: layouts[name].unflatten(vector) for name, vector in vectors.items()})


def join_all(layouts: Mapping[str, Layout], groups: Mapping[str, Variables]) -> Trees:
    return Trees({name: layouts[name].join(variables) for name, variables in groups.items()})


def _arranged(arrays: Any, like: Any) -> Any:
    """In the structure, shapes and types of `like`."""
    shapes, structure = jax.tree.flatten(like)
    arrays = [each if hasattr(each, "astype") else jnp.asarray(each) for each in arrays]
    pairs = zip(arrays, shapes, strict=True)
    return jax.tree.unflatten(structure, [array.astype(each.dtype).reshape(each.shape) for array, each in pairs])
