"""The adder of the compiled loop: a window of the latest steps, which is cut into items whenever it is full."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..adders import cut_items
from ..items import Item, Sequences, Trajectory, Transitions

Held = TypeVar("Held")


class Window:
    """Its steps are a `Trajectory` whose every array starts with [length, B], of which the first `filled` count."""

    def __init__(self, spec: Transitions | Sequences) -> None:
        self.spec = spec

    def empty(self, blank_step: Trajectory, width: int) -> Trajectory:
        return jax.tree.map(lambda leaf: np.zeros((self.spec.length, width, *leaf.shape[1:]), leaf.dtype), blank_step)

    def append(self, steps: Trajectory, filled: Any, step: Trajectory) -> Trajectory:
        if self.spec.length == 1:
            return jax.tree.map(lambda leaf: leaf[None], step)

        def write(held: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(held, new, filled, 0, allow_negative_indices=False)

        return jax.tree.map(write, steps, step)

    def hand_over(
        self, steps: Trajectory, filled: Any, insert: Callable[[Held, Item, Any], Held], held: Held
    ) -> tuple[Trajectory, Any, Held]:
        """If it is full, insert an item for each environment into `held`, and drop the steps that no item needs.

        `insert(held, items, wanted)` must change nothing unless `wanted`.
        """
        length, period = self.spec.length, self.spec.period

        def once(carry: tuple[Trajectory, Any, Held]) -> tuple[Trajectory, Any, Held]:
            steps, filled, held = carry
            is_full = filled == length
            held = insert(held, cut_items(steps, self.spec), is_full)
            if period < length:
                steps = jax.tree.map(lambda leaf: jnp.where(is_full, jnp.roll(leaf, -period, axis=0), leaf), steps)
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
