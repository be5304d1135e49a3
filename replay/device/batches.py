"""One call's batches from a device's stores, and their priorities on the way back. These functions are pure."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...environments.pure.batch import counted_key
from ...runtime.fixed_loops import Flag
from ..items import Item
from ..table_specs import MAIN
from ..tables import Draw
from .store import Contents, Store, in_batches

Stores = dict[str, Contents]  # by table
MakeItems = Callable[[Contents, jax.Array, int], Item]


class Sampler:
    """Each table gives its `rows` of a batch. One that is `derived` has them made from the main table's contents."""

    def __init__(
        self,
        stores: Mapping[str, Store],
        rows: Mapping[str, int],
        batches: int,
        derived: Mapping[str, MakeItems] | None = None,
    ) -> None:
        self._stores, self._rows, self._batches, self._derived = stores, rows, batches, derived or {}

    @property
    def is_prioritized(self) -> bool:
        return self._stores[MAIN].is_prioritized

    def draw(self, stores: Stores, stream: Any, updates: Any, progress: jax.Array, due: Flag) -> tuple[Draw, Stores]:
        """The same `stream` and count of `updates` give the same draw."""
        drawn, stores = {}, dict(stores)
        for place, (name, rows) in enumerate(self._rows.items()):
            key, shape = counted_key(stream + place, updates), (self._batches, rows)
            if name in self._derived:
                items = self._derived[name](stores[MAIN], key, self._batches * rows)
                drawn[name] = Draw(in_batches(items, shape), jnp.ones(shape), None)
            else:
                drawn[name], stores[name] = self._stores[name].draw(stores[name], key, shape, progress, due)
        parts = [(each.items, each.weights) for each in drawn.values()]
        items, weights = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *parts)
        slots = {name: each.slots for name, each in drawn.items()}
        return Draw(items, weights if self.is_prioritized else None, slots), stores

    def update_priorities(self, stores: Stores, slots: Mapping[str, Any], priorities: jax.Array, due: Flag) -> Stores:
        by_table = jnp.split(priorities, np.cumsum(list(self._rows.values()))[:-1], axis=1)
        return stores | {
            name: self._stores[name].update_priorities(stores[name], slots[name], own, due)
            for name, own in zip(self._rows, by_table, strict=True)
            if name not in self._derived
        }
