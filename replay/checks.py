"""Check items that a user inserts. One bad item would spoil every batch that it is drawn into."""

from typing import Any

import jax
import numpy as np

from ..environments.specs.spaces import finite_as_float32, flatten
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from .items import Item


def checked_items(items: Any, blank: Item, spec: EnvironmentSpec) -> Item:
    """As NumPy arrays of the table's types."""
    kind, structure = type(blank).__name__, jax.tree.structure(blank)
    names = [jax.tree_util.keystr(path)[1:] for path, _ in jax.tree.leaves_with_path(blank)]
    shapes = [f"{leaf.dtype}[{', '.join(['B', *map(str, leaf.shape)])}]" for leaf in jax.tree.leaves(blank)]
    form = ", ".join(map(" ".join, zip(names, shapes, strict=True)))
    wanted = f"The table takes a {kind} in the agent's form: {form}; any other field is ()."
    if type(items) is not type(blank):
        raise TroupeError(f"insert got a {type(items).__name__}. {wanted}")
    try:
        leaves = [np.asarray(leaf) for leaf in structure.flatten_up_to(items)]  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        raise TroupeError(f"these items have other parts than the table's ({str(error)[:100]}). {wanted}") from None
    count, converted = np.shape(items.reward)[:1] or (1,), []
    for name, leaf, like in zip(names, leaves, jax.tree.leaves(blank), strict=True):
        if leaf.shape != (*count, *like.shape):
            raise TroupeError(f"the items' {name} has shape {leaf.shape}, not {(*count, *like.shape)}. {wanted}")
        if leaf.dtype.kind not in "biuf" or not finite_as_float32(leaf).all():
            raise TroupeError(f"the items' {name} holds something other than finite numbers.")
        converted.append(leaf.astype(like.dtype, copy=False))
        if like.dtype.kind != "f" and not np.array_equal(converted[-1], leaf):
            raise TroupeError(f"the items' {name} holds values that {like.dtype} cannot. {wanted}")
    items = jax.tree.unflatten(structure, converted)
    for space, actions in zip(flatten(spec.action, spec.action), flatten(spec.action, items.action), strict=True):
        if not space.is_continuous and ((actions < 0) | (actions >= space.categories.ravel())).any():
            raise TroupeError(f"the items' action is outside {space}, whose categories agents count from 0.")
    return items
