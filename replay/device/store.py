"""A store is one device's share of a table. Its functions are pure.

It cuts items from a ring of steps, and may also hold older, ready-made items from a dataset or a checkpoint.
An item is known by its age, which is the number of newer items. Its sampling weight has a slot that never changes.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...environments.pure.batch import counted_key
from ...runtime.fixed_loops import Flag
from ..items import Item, select
from ..table_specs import MAIN, SMALLEST_PRIORITY, Prioritized, Queue, TableSpec
from ..tables import Draw, in_batches, split_by_table
from . import weights as tree
from .hindsight import no_episodes
from .steps import RingShape, StepRing, zeros


@dataclasses.dataclass(frozen=True)
class StoreShape:
    capacity: int  # items
    ready_made: int = 0  # how many of those may come from a dataset, or from a checkpoint without such a ring
    ring: RingShape | None = None
    has_goals: bool = False

    def inheriting(self) -> "StoreShape":
        """Adds room for a checkpoint's items, and for all frames: a step that left early would take them with it."""
        ring = self.ring and dataclasses.replace(self.ring, frame_rows=self.ring.most_frame_rows)
        return dataclasses.replace(self, ready_made=self.capacity, ring=ring)


class Contents(NamedTuple):
    steps: Any  # `Steps`, or None
    episodes: Any  # hindsight's `Episodes`, or None
    ready_made: Any  # items, with the newest last; or None
    weights: tree.Levels  # empty unless prioritised
    max_priority: Any
    size: Any
    fresh: Any  # Items below this age come from the ring.
    slot: Any  # of the next item


class Store:
    def __init__(self, shape: StoreShape, spec: TableSpec, blank: Item, axis_name: str | None = None) -> None:
        self.shape, self._spec, self._blank, self._axis_name = shape, spec, blank, axis_name
        self.is_prioritized = isinstance(spec.sampling, Prioritized)

    @property
    def ring(self) -> StepRing:
        assert self.shape.ring
        return StepRing(self.shape.ring, self._spec.items, self._blank)

    def empty(self) -> Contents:
        shape, zero = self.shape, np.int32(0)
        ready_made = jax.tree.map(lambda leaf: zeros(shape.ready_made, like=leaf), self._blank)
        return Contents(
            steps=self.ring.empty() if shape.ring else None,
            episodes=no_episodes(self.ring.shape) if shape.has_goals else None,
            ready_made=ready_made if shape.ready_made else None,
            weights=tree.empty(shape.capacity) if self.is_prioritized else (),
            max_priority=np.float32(1),
            size=zero,
            fresh=zero,
            slot=zero,
        )

    def commit(self, contents: Contents, count: jax.Array, most_steps: int) -> Contents:
        """Adds the items that `count` written steps complete, at the largest priority so far."""
        ring, capacity = self.ring, self.shape.capacity
        steps, added = ring.commit(contents.steps, count)
        weights = contents.weights
        if self.is_prioritized:
            new = np.arange(-(-most_steps // ring.spec.period) * ring.shape.width, dtype=np.int32)
            weight = jnp.full(len(new), self._weight(contents.max_priority))
            weights = tree.assign(weights, (contents.slot + new) % capacity, weight, added > new)
        size, fresh = (jnp.minimum(each + added, capacity) for each in (contents.size, contents.fresh))
        slot = (contents.slot + added) % capacity
        contents = contents._replace(steps=steps, weights=weights, size=size, fresh=fresh, slot=slot)
        may_lose_frames = ring.shape.frame_rows < ring.shape.most_frame_rows
        return self._drop_incomplete(contents, most_steps) if may_lose_frames else contents

    def draw(
        self, contents: Contents, key: jax.Array, shape: tuple[int, int], progress: jax.Array, due: Flag
    ) -> tuple[Draw, Contents]:
        sampling, count, weights = self._spec.sampling, shape[0] * shape[1], jnp.ones(shape)
        if isinstance(sampling, Prioritized):
            slots, chances = tree.draw(contents.weights, key, count)
            ages, chances = self.slots_of(contents, slots), chances.reshape(shape)  # `slots_of` is its own inverse.
            least = chances.min(axis=-1, keepdims=True)
            least = jax.lax.pmin(least, self._axis_name) if self._axis_name else least  # of the whole batch
            weights = sampling.weights(chances, progress, least)
        elif isinstance(sampling, Queue):
            ages = contents.size - 1 - np.arange(count, dtype=np.int32)
            contents = contents._replace(size=contents.size - count * due)
        else:
            ages = self.any_ages(contents, key, count)
        items, slots = in_batches((self.items_at(contents, ages), self.slots_of(contents, ages)), shape)
        return Draw(items, weights, slots), contents

    def any_ages(self, contents: Contents, key: jax.Array, count: int) -> jax.Array:
        size = jnp.maximum(contents.size, 1).astype(jnp.uint32)
        return (jax.random.bits(key, (count,), jnp.uint32) % size).astype(jnp.int32)

    def items_at(self, contents: Contents, ages: Any, from_ring: Item | None = None) -> Item:
        """Returns the items of these ages. `from_ring` takes the place of those that the ring would give."""
        if from_ring is None and self.shape.ring:
            from_ring = self.ring.items_at(contents.steps, ages)
        if from_ring is not None and not self.shape.ready_made:
            return from_ring
        old = select(contents.ready_made, (contents.fresh - ages - 1) % self.shape.ready_made)
        if from_ring is None:
            return old
        is_fresh, xp = ages < contents.fresh, ages.__array_namespace__()
        return jax.tree.map(lambda new, other: xp.where(is_fresh, new.T, other.T).T, from_ring, old)

    def slots_of(self, contents: Contents, ages: Any) -> Any:
        return (contents.slot - 1 - ages) % self.shape.capacity

    def update_priorities(self, contents: Contents, slots: jax.Array, priorities: jax.Array, due: Flag) -> Contents:
        """Sets the weights in these slots, except where a skipped update has left NaN."""
        slots, priorities = slots.reshape(-1), priorities.reshape(-1)
        known = jnp.isfinite(priorities) & due
        largest = jnp.maximum(contents.max_priority, jnp.where(known, priorities, 0.0).max())
        return contents._replace(
            weights=tree.assign(contents.weights, slots, self._weight(priorities), known),
            max_priority=jax.lax.pmax(largest, self._axis_name) if self._axis_name else largest,
        )

    def _drop_incomplete(self, contents: Contents, most_steps: int) -> Contents:
        """Drops the items whose frames were overwritten, and all older ones. A step can overwrite two stacks."""
        ring = self.ring
        rows = 2 * ring.shape.depth * (most_steps + 1) // ring.spec.period + 2
        ages = contents.size - 1 - np.arange(rows * ring.shape.width, dtype=np.int32)
        size = jnp.where((ages >= 0) & ring.has_lost_frames(contents.steps, ages), ages, contents.size).min()
        weights = contents.weights
        if self.is_prioritized:
            weights = tree.assign(weights, self.slots_of(contents, ages), jnp.zeros(len(ages)), ages >= size)
        return contents._replace(size=size, weights=weights)

    def _weight(self, priority: jax.Array) -> jax.Array:
        assert isinstance(self._spec.sampling, Prioritized)
        return jnp.maximum(priority, SMALLEST_PRIORITY) ** self._spec.sampling.priority_exponent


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
        self.is_prioritized = any(store.is_prioritized for store in stores.values())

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
