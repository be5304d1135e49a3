"""Plays the teams that do not learn: at random, by a user's function, or as another run does."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...actors import Decision, Policy, PolicyInputs
from ...actors.exploration import random_action
from ...environments.games.joint import FORBIDDEN_BY_THE_MASK, OUTSIDE_ITS_SPACE, spec_of_agent
from ...environments.specs.game import AGENTS, STATUS, Status
from ...environments.specs.masks import allowed_actions
from ...environments.specs.spaces import Nest, Space, describe, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group
from ...runtime.errors import TroupeError
from ...runtime.references import resolve
from ...runtime.users_code import is_users_error, users_line
from ..agent import Agent
from .acting import decide
from .team import where


class Player(NamedTuple):
    """`act(step)` returns actions for at least the player's agents, and its next state. It reads its `groups`."""

    act: Callable[[PolicyInputs], tuple[Mapping[str, Nest], Any]]
    groups: Mapping[str, Group] = {}
    initial_state: Any = ()


def scripted_player(reference: str, agents: tuple[str, ...], spec: EnvironmentSpec) -> Player:
    """Plays at `random`, or by the named function in JAX from a key and one agent's observation to its action."""
    choose = None if reference == "random" else resolve(reference)

    def act(step: PolicyInputs) -> tuple[dict[str, Nest], Any]:
        actions = {}
        for agent, key in zip(agents, jax.random.split(step.key, len(agents)), strict=True):
            own, seen = spec_of_agent(spec, agent), step.observation[AGENTS][agent]
            chosen = _by_function(choose, reference, own, seen, key) if choose else random_action(own, seen, key)
            acts = step.observation[STATUS][:, spec.game.agents.index(agent)] == Status.ACTS  # type: ignore[union-attr]
            actions[agent] = where(acts, chosen, own.blank_action(1))  # A waiting agent's choice is not checked.
        return actions, ()

    return Player(act)


def trained_player(agent: Agent, prefix: str, samples: bool = False) -> Player:
    """Plays as a game's agent does in evaluation. The names of its groups get this prefix."""

    def act(step: PolicyInputs) -> tuple[dict[str, Nest], Any]:
        params = {name: step.params[prefix + name] for name in agent.policy.groups}
        decision = decide(agent, dataclasses.replace(step, params=params, evaluating=step.evaluating or not samples))
        return decision.action, decision.state

    groups = {prefix + name: Group(agent.groups[name].init) for name in agent.policy.groups}
    return Player(act, groups, agent.policy.initial_state)


def alone(player: Player, agent: str, spec: EnvironmentSpec) -> Policy:
    """Returns a player's policy on one agent's own observations, as if that agent were always to move."""
    assert spec.game
    status = np.array([Status.ACTS if each == agent else Status.WAITS for each in spec.game.agents], np.int32)

    def act(step: PolicyInputs, config: Any, networks: Any) -> Decision:
        seen = spec.blank_observation(len(step.rank))
        seen[AGENTS][agent], seen[STATUS] = step.observation, seen[STATUS] + status
        actions, state = player.act(dataclasses.replace(step, observation=seen, explaining=False))
        return Decision(actions[agent], state=state)

    return Policy(act, list(player.groups), player.initial_state)


def _by_function(choose: Any, reference: str, spec: EnvironmentSpec, seen: Nest, key: jax.Array) -> Nest:
    """Calls a user's function on a batch of observations, and marks each bad choice for the environment to refuse."""
    raw = map_spaces(lambda space, part: part if space.is_continuous else part + space.low, spec.observation, seen)
    count = len(jax.tree.leaves(seen)[0])
    needed = (
        f"{reference} must be a function in JAX from a key and one observation, {describe(spec.observation)}, to "
        f"an action, {describe(spec.action)}"
    )

    def in_agents_form(space: Space, part: Any, allowed: jax.Array | None) -> jax.Array:
        if jnp.shape(part) != (count, *space.shape):
            raise TroupeError(f"{needed}. But it returned shape {jnp.shape(part)[1:]}.")
        action = space.from_raw_action(part, jnp)
        if space.is_continuous:
            return action
        choices = marked = action.reshape(count, -1)
        if allowed is not None:
            is_allowed = jnp.take_along_axis(allowed, choices[..., None], axis=-1, mode="clip")[..., 0]
            marked = jnp.where(is_allowed, choices, FORBIDDEN_BY_THE_MASK)
        is_outside = (choices < 0) | (choices >= space.categories.ravel())
        return jnp.where(is_outside, OUTSIDE_ITS_SPACE, marked).reshape(action.shape)

    try:
        chosen = jax.vmap(choose)(jax.random.split(key, count), raw)
        return map_spaces(in_agents_form, spec.action, chosen, allowed_actions(spec, seen, jnp))
    except (KeyError, TypeError, ValueError) as error:
        where_it_fails = f" at {users_line(error)}" if is_users_error(error) else ""
        cause = f"{type(error).__name__}: {str(error).splitlines()[0].rstrip('.')}"
        cure = " Use jnp.where in the place of `if`." if isinstance(error, jax.errors.TracerBoolConversionError) else ""
        raise TroupeError(f"{needed}. It fails{where_it_fails} with {cause}.{cure}") from error
