"""What an agent declares about acting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ..environments.specs.spaces import Nest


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
    explaining: bool = False  # a user asks why: give `action_values`, `distribution` or `value` among the extras


class Decision(NamedTuple):
    """What a policy returns, when a bare action is not enough."""

    action: Nest
    extras: Any = ()  # stored in replay with the step
    state: Any = ()


@dataclass(frozen=True)
class Policy:
    """`act(step, config, networks)` is pure and batched, and returns a `Decision` or a bare action."""

    act: Callable[..., Any]
    groups: Sequence[str]  # those that actors receive
    initial_state: Any = ()  # of one environment
    uses_targets: bool = False  # actors get the target copy of groups that have one
