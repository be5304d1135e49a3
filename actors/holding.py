"""A policy that was trained with an action repeat decides only at every n-th step, and holds its action between."""

from typing import Any, NamedTuple

import jax

from ..environments.specs.spaces import Nest


class Held(NamedTuple):
    """The state of such a policy, for one environment or with a leading axis for a batch."""

    action: Nest
    memory: Any  # the recurrent state, which advances only when the policy decides
    steps_left: Any  # for which the action is still to be held; 0 at an episode's start


def hold(held: Held, action: Nest, memory: Any, repeat: int, xp: Any) -> Held:
    """Returns the state after one more step. The new `action` and `memory` count only where a decision is due."""
    is_due = xp.asarray(held.steps_left) == 0

    def choose(new: Any, old: Any) -> Any:
        return xp.where(is_due.reshape(is_due.shape + (1,) * (new.ndim - is_due.ndim)), new, old)

    action, memory = jax.tree.map(choose, (action, memory), (held.action, held.memory))
    return Held(action, memory, xp.where(is_due, repeat, held.steps_left) - 1)
