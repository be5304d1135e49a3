"""Presents a game in JAX as one environment, whose observation and action hold a part for each agent."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError
from ..pure.checks import LOST_MOVE_STATUS, checked_reset, checked_step
from ..pure.protocol import PureStep, declared_spaces
from ..pure.state_layout import StateLayout, with_fresh_keys
from ..specs.conversion import make_spec
from ..specs.game import AGENTS, PLANNING_STATE, REWARDS, STATUS, WORLD_STATE, Status
from ..specs.observations import pick_parts
from ..specs.reading import Reading
from ..specs.spaces import Nest, Space
from .joint import joint_spec, nothing_seen
from .rules import Rules


def is_pure_game(env: Any) -> bool:
    return hasattr(env, "observation_spaces") and hasattr(env, "action_spaces")


class _State(NamedTuple):
    own: Any
    is_present: Any  # for each agent: it has acted or is to act, and has not ended since


class JointGame:
    """Joins a `PureGame`'s agents. An episode ends when all have ended, or in a game of turns, when none is to move.

    For planning, the observation also holds the game's state as bytes. That way it reaches the policy in every loop.
    """

    def __init__(self, game: Any, name: str, reading: Reading) -> None:
        self._game, self._name, self._agents = game, name, tuple(game.observation_spaces)
        if set(game.action_spaces) != set(self._agents) or not all(isinstance(each, str) for each in self._agents):
            raise TroupeError(f"{name}: observation_spaces and action_spaces must be dicts by the same agents' names.")
        takes_turns, may_wait = bool(getattr(game, "takes_turns", False)), hasattr(game, "acting")
        if takes_turns and not may_wait:
            raise TroupeError(f"{name} takes turns, so it needs acting(state), which says whose turn it is.")
        self._specs = {
            agent: make_spec(game.observation_spaces[agent], game.action_spaces[agent], f"{name}: {agent}", reading)
            for agent in self._agents
        }
        self._everyone = np.ones(len(self._agents), bool)
        self._has_world_state, self._plans = reading.world_state and hasattr(game, "world_state"), reading.planning
        more = self._further_spaces() if self._has_world_state or self._plans else {}
        self.spec = joint_spec(self._specs, more, reading, name, takes_turns=takes_turns, may_wait=may_wait)
        assert self.spec.game
        self.rules = Rules(self.spec.game, reading)
        if hasattr(game, "render"):
            self.render = lambda state: game.render(state.own)

    def reset(self, key: jax.Array) -> tuple[_State, Nest]:
        own, seen = checked_reset(self._game.reset(key), self._name)
        acts = self._acting(own, self._everyone)
        return _State(own, acts), self._joint(own, seen, acts.astype(jnp.int32), jnp.zeros(len(self._agents)))

    def step(self, key: jax.Array, state: _State, actions: Nest) -> tuple[_State, PureStep]:
        assert self.spec.game
        own, step = checked_step(self._game.step(key, state.own, actions), self._name)
        rewards = self._for_each("reward", step.reward, jnp.float32)
        terminated = self._for_each("terminated", step.terminated, bool)
        truncated = self._for_each("truncated", step.truncated, bool) & ~terminated
        acts = self._acting(own, state.is_present) & ~terminated & ~truncated
        status = jnp.select([terminated, truncated], [Status.TERMINATED, Status.TRUNCATED], acts.astype(jnp.int32))
        had_ended = self._acting(state.own, state.is_present) & ~state.is_present
        status = jnp.where(had_ended & acts, LOST_MOVE_STATUS, status)
        is_present = acts | (state.is_present & ~terminated & ~truncated)
        is_over = ~(acts if self.spec.game.takes_turns else is_present).any()
        observation, reward = (
            self._joint(own, step.observation, status, rewards),
            rewards @ self.spec.game.score_weights,
        )
        return _State(own, is_present), PureStep(observation, reward, is_over & ~truncated.any(), is_over, step.info)

    def planning_step(self, key: jax.Array, own: Any, actions: Nest) -> tuple[Any, PureStep]:
        """Takes a step from the game's own state, for a search, which must not see what the state's keys will draw."""
        key, fresh = jax.random.split(key)
        own = getattr(self._game, "with_fresh_keys", with_fresh_keys)(fresh, own)
        state, step = self.step(key, _State(own, self._everyone), actions)
        return self.layout.unpack(self.layout.pack(state.own)), step

    def adopt(self, given: Any) -> tuple[Any, jax.Array]:
        """Checks a state that a user has brought. Returns it in the form that a search needs, and who is to move."""
        try:
            own = self._game.adopt(given) if hasattr(self._game, "adopt") else given
            fits = jax.tree.map(lambda like, leaf: like.shape == jnp.shape(leaf), self.layout.example, own)
        except (AttributeError, TypeError, ValueError):
            fits = False
        if not all(jax.tree.leaves(fits)):
            raise TroupeError(f"`state` must be one of {self._name}'s own, as its reset or step returns it.")
        return self.layout.unpack(self.layout.pack(own)), self._acting(own, self._everyone).argmax()

    def _further_spaces(self) -> dict[str, Nest]:
        game, key, more = self._game, jax.eval_shape(jax.random.key, 0), {}
        own, _ = jax.eval_shape(game.reset, key)
        if self._has_world_state:
            shapes = jax.eval_shape(game.world_state, own)
            more[WORLD_STATE] = jax.tree.map(lambda part: Space.of("Box", part.shape, np.float32), shapes)
        if self._plans:
            actions = {agent: nothing_seen(spec.action) for agent, spec in self._specs.items()}
            self.layout = StateLayout(own, lambda state: jax.eval_shape(game.step, key, state, actions)[0], self._name)
            more[PLANNING_STATE] = Space.of("Box", jax.eval_shape(self.layout.to_bytes, own).shape, np.uint8, 0, 255)
        return more

    def _acting(self, own: Any, otherwise: Any) -> jax.Array:
        if not hasattr(self._game, "acting"):
            return jnp.asarray(otherwise)
        if not isinstance(flags := self._game.acting(own), Mapping):
            raise TroupeError(f"{self._name}: acting(state) must return a dict with a truth value for every agent.")
        return self._for_each("acting", flags, bool)

    def _joint(self, own: Any, seen: Any, status: jax.Array, rewards: jax.Array) -> Nest:
        try:
            parts = {agent: pick_parts(spec.observation, seen[agent]) for agent, spec in self._specs.items()}
        except (KeyError, IndexError, TypeError):
            raise TroupeError(f"{self._name} must give a dict with an observation for every agent.") from None
        observation = {AGENTS: parts, STATUS: status, REWARDS: rewards}
        observation |= {WORLD_STATE: self._game.world_state(own)} if self._has_world_state else {}
        return observation | ({PLANNING_STATE: self.layout.to_bytes(own)} if self._plans else {})

    def _for_each(self, what: str, value: Any, dtype: Any) -> jax.Array:
        """Returns an array with an entry for each agent, given a dict by agent or one value for all."""
        if isinstance(value, Mapping) and (missing := [agent for agent in self._agents if agent not in value]):
            keys = ", ".join(map(str, value))
            raise TroupeError(f"{self._name}: {what} has nothing for the agent {missing[0]}. Its keys are {keys:.200}.")
        values = [value[agent] if isinstance(value, Mapping) else value for agent in self._agents]
        if any(each is None or jnp.size(each) != 1 for each in values):
            raise TroupeError(f"{self._name}: {what} must be one number, or a dict with one for every agent.")
        return jnp.stack([jnp.asarray(each, dtype).reshape(()) for each in values])


class Solitaire:
    """Presents an environment for one agent as a game of turns, so that its policy can plan."""

    takes_turns = True

    def __init__(self, env: Any, name: str) -> None:
        self.observation_spaces, self.action_spaces = ({"player": each} for each in declared_spaces(env, name))
        self._env, self.with_fresh_keys = env, getattr(env, "with_fresh_keys", with_fresh_keys)
        if hasattr(env, "render"):
            self.render = env.render

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state, observation = self._env.reset(key)
        return state, {"player": observation}

    def step(self, key: jax.Array, state: Any, actions: Nest) -> tuple[Any, PureStep]:
        state, step = self._env.step(key, state, actions["player"])
        return state, step._replace(observation={"player": step.observation})

    def acting(self, state: Any) -> dict[str, bool]:
        return {"player": True}
