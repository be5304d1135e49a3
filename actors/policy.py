"""Defines how an agent declares its policy, and what that function takes and returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ..environments.specs.spaces import Nest


class Ply(NamedTuple):
    """The result of a move that a search tries. Every array starts with [B]."""

    observation: Nest  # of the player that is now to move
    reward: jax.Array  # of the player that moved
    terminated: jax.Array
    is_same_player: jax.Array


class Planning(NamedTuple):
    """What `--planning` gives a policy: the batch's `state`, and `step(key, state, action) -> (state, Ply)`."""

    state: Any
    step: Callable[[jax.Array, Any, Nest], tuple[Any, Ply]]

    def changing(self, change: Callable[[Ply], Ply]) -> "Planning":
        """Returns the same model, with `change` applied to the result of every move."""

        def step(key: jax.Array, state: Any, action: Nest) -> tuple[Any, Ply]:
            state, ply = self.step(key, state, action)
            return state, change(ply)

        return Planning(self.state, step)


@dataclass(frozen=True)
class PolicyInputs:
    """What a policy sees, for a batch of B environments."""

    params: Mapping[str, Any]
    observation: Nest
    state: Any  # already reset where an episode starts
    key: jax.Array
    env_steps: jax.Array  # of the whole run, as a float
    progress: jax.Array  # from 0 to 1 over the run
    rank: jax.Array  # [B]: each environment's place among those of all actors, from 0 to 1
    evaluating: bool
    explaining: bool = False  # if so, return `action_values`, `distribution` or `value` among the extras
    planning: Planning | None = None  # None too where the state is not known; the extras keep their shapes


class Decision(NamedTuple):
    """What a policy returns, when a bare action is not enough."""

    action: Nest
    extras: Any = ()  # stored in replay with the step
    state: Any = ()


def as_decision(returned: Any) -> Decision:
    return returned if isinstance(returned, Decision) else Decision(returned)


@dataclass(frozen=True)
class Policy:
    """`act(step, config, networks)` is pure and batched, and returns a `Decision` or a bare action."""

    act: Callable[[PolicyInputs, Any, Any], Any]
    groups: Sequence[str]  # those that actors receive
    initial_state: Any = ()  # of one environment
    uses_targets: bool = False  # actors get the target copy of groups that have one
    annotate: Callable[[Nest], dict[str, Any]] | None = None  # plain Python, which fills in extras from observations
