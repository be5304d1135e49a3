"""One device's share of a table: a ring of items, with pure functions to insert, draw and reprioritise."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..items import Item
from ..table_specs import Prioritized, Queue, Uniform
from ..tables import SMALLEST_PRIORITY
from . import weights as tree


class Cursor(NamedTuple):
    """Kept apart from the contents, because it is the same for every seed and device."""

    next_slot: Any
    size: Any


class Contents(NamedTuple):
    items: Item  # [capacity, ...]
    weights: tree.Levels  # empty unless prioritised
    max_priority: Any


class Drawn(NamedTuple):
    """Every array starts with [batches, items in a batch]."""

    items: Item
    slots: jax.Array
    weights: jax.Array | None  # of importance; None unless prioritised


class Ring:
    """Each insert brings `per_insert` items, and each draw takes `batches` batches of `per_batch`."""

    def __init__(
        self,
        sampling: Uniform | Queue,
        per_insert: int,
        batches: int,
        per_batch: int,
        devices: int = 1,
        axis_name: str | None = None,
    ) -> None:
        self._sampling, self._shape, self._axis_name = sampling, (batches, per_batch), axis_name
        self.is_prioritized = isinstance(sampling, Prioritized)
        self._per_draw = per_draw = batches * per_batch
        if isinstance(sampling, Uniform):
            self.granule, self.capacity = 1, max(sampling.capacity // devices, 1)
        else:  # a queue is drawn from as soon as it can be, so its size stays a multiple of the granule
            self.granule = math.gcd(per_insert, per_draw)
            self.capacity = per_insert + per_draw - self.granule
        self._hands_over = isinstance(sampling, Queue) and per_insert == per_draw

    def empty(self, blank: Item) -> Contents:
        items = jax.tree.map(lambda leaf: np.zeros((self.capacity, *leaf.shape), leaf.dtype), blank)
        return self.holding(items, np.zeros(self.capacity, np.float32), 1.0)

    def holding(self, items: Item, weights: np.ndarray, max_priority: float) -> Contents:
        return Contents(items, tree.build(weights) if self.is_prioritized else (), np.float32(max_priority))

    def insert(self, held: tuple[Contents, Cursor], items: Item, wanted: jax.Array) -> tuple[Contents, Cursor]:
        """At the largest priority so far. Unless `wanted`, no item changes, which costs less than a branch."""
        (contents, cursor), count = held, items.size
        added = jnp.where(wanted, count, 0)
        after = Cursor((cursor.next_slot + added) % self.capacity, jnp.minimum(cursor.size + added, self.capacity))
        if self._hands_over:  # it is empty now
            return contents._replace(items=items), after
        newest = np.arange(count, dtype=np.int32)[-self.capacity :]
        slots = (cursor.next_slot + newest) % self.capacity
        targets = jnp.where(wanted, slots, self.capacity + newest)

        def write(rows: jax.Array, new: jax.Array) -> jax.Array:
            return rows.at[targets].set(new[-self.capacity :], mode="drop", unique_indices=True)

        contents = contents._replace(items=jax.tree.map(write, contents.items, items))
        if self.is_prioritized:
            weights = jnp.full(len(slots), self._weight(contents.max_priority))
            contents = contents._replace(weights=tree.assign(contents.weights, slots, weights, wanted))
        return contents, after

    def draw(self, contents: Contents, cursor: Cursor, key: jax.Array, progress: jax.Array) -> tuple[Drawn, Cursor]:
        oldest, weights = cursor.next_slot + self.capacity - cursor.size, None
        if isinstance(self._sampling, Prioritized):
            slots, chances = tree.draw(contents.weights, key, self._per_draw)
            weights = self._sampling.weights(chances.reshape(self._shape), progress)
            if self._axis_name:  # the largest of the whole batch is 1
                least = chances.reshape(self._shape).min(axis=-1)
                pair = jnp.stack([least, jax.lax.pmin(least, self._axis_name)], axis=-1)
                weights = weights * self._sampling.weights(pair, progress)[:, :1]
        elif isinstance(self._sampling, Uniform):
            ages = jax.random.bits(key, (self._per_draw,), jnp.uint32) % cursor.size.astype(jnp.uint32)
            slots = (oldest + ages.astype(jnp.int32)) % self.capacity
        else:
            slots = (oldest + np.arange(self._per_draw, dtype=np.int32)) % self.capacity
            cursor = cursor._replace(size=cursor.size - self._per_draw)
        slots = slots.reshape(self._shape)

        def read(held: jax.Array) -> jax.Array:
            if self._hands_over:
                return held.reshape(*self._shape, *held.shape[1:])
            return held.at[slots].get(mode="promise_in_bounds")

        return Drawn(jax.tree.map(read, contents.items), slots, weights), cursor

    def update_priorities(self, contents: Contents, slots: jax.Array, priorities: jax.Array) -> Contents:
        """`priorities` is NaN where an update was skipped."""
        slots, priorities = slots.reshape(-1), priorities.reshape(-1)
        known = jnp.isfinite(priorities)
        largest = jnp.maximum(contents.max_priority, jnp.where(known, priorities, 0.0).max())
        return contents._replace(
            weights=tree.assign(contents.weights, slots, self._weight(priorities), known),
            max_priority=jax.lax.pmax(largest, self._axis_name) if self._axis_name else largest,
        )

    def _weight(self, priority: jax.Array) -> jax.Array:
        assert isinstance(self._sampling, Prioritized)
        return jnp.maximum(priority, SMALLEST_PRIORITY) ** self._sampling.priority_exponent
