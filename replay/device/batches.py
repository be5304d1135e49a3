"""Draws one call's batches from a device's stores, and sets their priorities. These functions are pure."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...environments.pure.batch import counted_key
from ...runtime.fixed_loops import Flag
from ..items import Item
from ..table_specs import MAIN
from ..tables import Draw, in_batches, split_by_table
from .store import Contents, Store

Stores = dict[str, Contents]  # by table
MakeItems = Callable[[Contents, jax.Array, int], Item]


class Sampler:
    """Takes `rows` of each batch from each table. A `derived` table makes its rows from the main table's contents."""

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
        """Returns the batches that follow from the random `stream` and the count of `updates`."""
        draws, stores = {}, dict(stores)
        for place, (name, rows) in enumerate(self._rows.items()):
            key, shape = counted_key(stream + place, updates), (self._batches, rows)
            if name in self._derived:
                items = self._derived[name](stores[MAIN], key, self._batches * rows)
                draws[name] = Draw(in_batches(items, shape), jnp.ones(shape), None)
            else:
                draws[name], stores[name] = self._stores[name].draw(stores[name], key, shape, progress, due)
        draw = Draw.mix(draws, jnp)
        return draw if self.is_prioritized else draw._replace(weights=None), stores

    def update_priorities(self, stores: Stores, slots: Mapping[str, Any], priorities: jax.Array, due: Flag) -> Stores:
        return stores | {
            name: self._stores[name].update_priorities(stores[name], slots[name], own, due)
            for name, own in split_by_table(priorities, self._rows).items()
            if name not in self._derived
        }
