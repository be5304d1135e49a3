"""The three forms of a parameter group: the tree that users see, the learner's two trees, and one flat vector."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NewType

import jax
import jax.numpy as jnp
import numpy as np

from ..networks.network import STATE

# Both map group names to parameters. Vectors are sent and stored, while policies, losses and users see trees.
Vectors = NewType("Vectors", dict[str, Any])
Trees = NewType("Trees", dict[str, Any])


class Variables(NamedTuple):
    """A group as the learner holds it. Its arrays are float32, except that integers in `state` stay integers."""

    weights: Any  # what an optimiser changes
    state: Any  # a network's, such as batch norm's; or all of a group that no optimiser trains


class Layout:
    """Converts one group between its forms. In its vector, weights come before state."""

    def __init__(self, shapes: Any, is_trained: bool = True) -> None:
        self.shapes, self.is_network = shapes, isinstance(shapes, Mapping) and STATE in shapes
        self._structure: Any = jax.tree.structure(shapes)
        self.size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
        weights, state = (shapes, ()) if is_trained else ((), shapes)
        if is_trained and self.is_network:
            weights, state = {name: shapes[name] for name in shapes if name != STATE}, shapes[STATE]
        held_state = jax.tree.map(lambda leaf: leaf if is_whole(leaf) else _as_float32(leaf), state)
        self.held = Variables(jax.tree.map(_as_float32, weights), held_state)

    def split(self, tree: Any) -> Variables:
        return _arranged(self._structure.flatten_up_to(tree), self.held)

    def join(self, variables: Variables) -> Any:
        return _arranged(jax.tree.leaves(variables), self.shapes)

    def unflatten(self, vector: Any) -> Any:
        return unflatten_leaves(vector, self.shapes)

    def difference(self, tree: Any) -> str | None:
        """Describes the first array of `tree` that does not fit, if there is one."""
        own, theirs = dict(self.describe()), dict(Layout(jax.tree.map(np.asarray, tree)).describe())
        for name in own | theirs:
            if own.get(name) != theirs.get(name):
                return f"{name or 'it'} is {theirs.get(name, 'missing')}, and {own.get(name, 'none')} is needed"
        return None

    def describe(self) -> list[list[Any]]:
        """Returns the name and shape of each array, in order."""
        return [
            [jax.tree_util.keystr(path, simple=True, separator="/"), list(leaf.shape)]
            for path, leaf in jax.tree.leaves_with_path(self.shapes)
        ]


def is_whole(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def flatten_leaves(tree: Any, xp: Any = jnp, dtype: Any = np.float32) -> Any:
    # On a CPU, XLA joins rows by copying. It joins vectors in a fused loop, which can take half of an update's time.
    rows = [xp.asarray(leaf, dtype).reshape(1, -1) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate(rows, axis=1)[0] if rows else xp.zeros(0, dtype)


def unflatten_leaves(vector: Any, like: Any) -> Any:
    """Splits a vector into a tree like `like`. A NumPy vector stays on the host."""
    sizes = [math.prod(leaf.shape) for leaf in jax.tree.leaves(like)]
    if isinstance(vector, np.ndarray):
        return _arranged(np.split(vector, np.cumsum(sizes, dtype=int))[:-1], like)
    return _arranged(jax.lax.split(vector, sizes) if sizes else [], like)


def layouts_of(groups: Mapping[str, Any], trained: Any = None) -> dict[str, Layout]:
    """Returns each group's layout. `trained` names the groups that an optimiser trains, by default all."""
    key, trained = jax.eval_shape(jax.random.key, 0), groups if trained is None else trained
    return {name: Layout(jax.eval_shape(group.init, key), name in trained) for name, group in groups.items()}


def unflatten_all(layouts: Mapping[str, Layout], vectors: Vectors) -> Trees:
    return Trees({name: layouts[name].unflatten(vector) for name, vector in vectors.items()})


def join_all(layouts: Mapping[str, Layout], groups: Mapping[str, Variables]) -> Trees:
    return Trees({name: layouts[name].join(variables) for name, variables in groups.items()})


def _as_float32(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, np.float32)


def _arranged(arrays: Any, like: Any) -> Any:
    """Returns the arrays in the structure, shapes and types of `like`."""
    shapes, structure = jax.tree.flatten(like)
    arrays = [each if hasattr(each, "astype") else jnp.asarray(each) for each in arrays]
    pairs = zip(arrays, shapes, strict=True)
    return jax.tree.unflatten(structure, [array.astype(each.dtype).reshape(each.shape) for array, each in pairs])
