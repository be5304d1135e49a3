"""The adder of the compiled loop: a window of the latest steps, which is cut into items whenever it is full."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..adders import cut_items
from ..items import Item, Sequences, Trajectory, Transitions, select

Held = TypeVar("Held")


class Window:
    """Its steps are a `Trajectory` of `length` steps in each of B environments, of which the first `filled` count.

    For transitions every array starts with [length, B]. For sequences it starts with [B, length], as the items do,
    since moving every observation costs more than acting on it.
    """

    def __init__(self, spec: Transitions | Sequences) -> None:
        self.spec = spec
        self._time_axis = 1 if isinstance(spec, Sequences) else 0

    def empty(self, blank_step: Trajectory, width: int) -> Trajectory:
        axes = (width, self.spec.length) if self._time_axis else (self.spec.length, width)
        return jax.tree.map(lambda leaf: np.zeros((*axes, *leaf.shape[1:]), leaf.dtype), blank_step)

    def append(self, steps: Trajectory, filled: Any, step: Trajectory) -> Trajectory:
        if self.spec.length == 1:
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, self._time_axis), step)

        def write(held: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(held, new, filled, self._time_axis, allow_negative_indices=False)

        return jax.tree.map(write, steps, step)

    def hand_over(
        self, steps: Trajectory, filled: Any, insert: Callable[[Held, Item, Any], Held], held: Held
    ) -> tuple[Trajectory, Any, Held]:
        """If it is full, insert an item for each environment into `held`, and drop the steps that no item needs.

        `insert(held, items, wanted)` must change nothing unless `wanted`.
        """
        length, period, axis = self.spec.length, self.spec.period, self._time_axis

        def once(carry: tuple[Trajectory, Any, Held]) -> tuple[Trajectory, Any, Held]:
            steps, filled, held = carry
            is_full = filled == length
            held = insert(held, self._cut(steps), is_full)
            if period < length:
                steps = jax.tree.map(lambda leaf: jnp.where(is_full, jnp.roll(leaf, -period, axis), leaf), steps)
            return steps, jnp.where(is_full, filled - period, filled), held

        if period == 1:  # nearly always full, so a branch would cost more than it saves
            return once((steps, filled, held))
        return jax.lax.while_loop(lambda carry: carry[1] == length, once, (steps, filled, held))

    def steps_until(self, items: int, filled: int) -> int:
        """The steps after which each environment will have given this many more items."""
        return self.spec.length + (items - 1) * self.spec.period - filled

    def after(self, steps: int, filled: int) -> tuple[int, int]:
        """The items that each environment gives in this many more steps, and how full the window is then."""
        items = max((filled + steps - self.spec.length) // self.spec.period + 1, 0)
        return items, filled + steps - items * self.spec.period

    def _cut(self, steps: Trajectory) -> Item:
        if isinstance(self.spec, Transitions):
            return cut_items(steps, self.spec)
        state, version = select((steps.state, steps.version), np.s_[:, 0])
        limit = self.spec.reward_clip
        reward = steps.reward if limit is None else steps.reward.clip(-limit, limit)
        return steps._replace(reward=reward, state=state, version=version)
