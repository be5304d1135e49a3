"""A game in JAX as one pure environment, with joint observations and actions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError
from ..pure.protocol import PureGame, PureStep
from ..pure.state_layout import StateLayout, Timed, with_fresh_keys
from ..specs.conversion import make_spec
from ..specs.game import AGENTS, PLANNING_STATE, REWARDS, STATUS, WORLD_STATE, Status
from ..specs.observations import pick_parts
from ..specs.reading import Reading
from ..specs.spaces import Nest, Space
from .joint import LOST_MOVE_STATUS, joint_spec, nothing_seen
from .rules import Rules


def is_pure_game(env: Any) -> bool:
    return hasattr(env, "observation_spaces") and hasattr(env, "action_spaces")


class _State(NamedTuple):
    own: Any
    is_present: jax.Array  # for each agent: it has acted or is to act, and has not ended since


class JointGame:
    """Joins a game's agents. An episode ends when all have ended, or in a game of turns, when none is to move."""

    def __init__(self, game: PureGame, name: str, reading: Reading) -> None:
        self.game, self._name, self._agents = game, name, tuple(game.observation_spaces)
        if set(game.action_spaces) != set(self._agents) or not all(isinstance(each, str) for each in self._agents):
            raise TroupeError(
                f"{name}: observation_spaces and action_spaces must be dicts with the same names as keys."
            )
        takes_turns = bool(getattr(game, "takes_turns", False))
        if takes_turns and not hasattr(game, "acting"):
            raise TroupeError(f"{name} takes turns, so it needs acting(state), which says whose turn it is.")
        self._specs = {
            agent: make_spec(game.observation_spaces[agent], game.action_spaces[agent], f"{name}: {agent}", reading)
            for agent in self._agents
        }
        self._has_world_state, self._plans = reading.world_state and hasattr(game, "world_state"), reading.planning
        more, may_wait = self._further_spaces(), hasattr(game, "acting")
        self.spec = joint_spec(self._specs, more, reading, name, takes_turns=takes_turns, may_wait=may_wait)
        assert self.spec.game
        self.rules = Rules(self.spec.game, reading)
        if hasattr(game, "render"):
            self.render = lambda state: game.render(state.own)

    def reset(self, key: jax.Array) -> tuple[_State, Nest]:
        own, seen = self._pair(self.game.reset(key), "reset must return (state, observations)")
        acts = self._acting(own, jnp.ones(len(self._agents), bool))
        return _State(own, acts), self._joint(own, seen, acts.astype(jnp.int32), jnp.zeros(len(self._agents)))

    def step(self, key: jax.Array, state: _State, actions: Nest) -> tuple[_State, PureStep]:
        assert self.spec.game
        own, step = self._pair(self.game.step(key, state.own, actions), "step must return (state, PureStep(...))")
        rewards = self._for_each("reward", step.reward, jnp.float32)
        terminated = self._for_each("terminated", step.terminated, bool)
        truncated = self._for_each("truncated", step.truncated, bool) & ~terminated
        acts = self._acting(own, state.is_present) & ~terminated & ~truncated
        status = jnp.select([terminated, truncated], [Status.TERMINATED, Status.TRUNCATED], acts.astype(jnp.int32))
        had_ended = self._acting(state.own, state.is_present) & ~state.is_present
        status = jnp.where(had_ended & acts, LOST_MOVE_STATUS, status)
        is_present = acts | (state.is_present & ~terminated & ~truncated)
        is_over = ~(acts if self.spec.game.takes_turns else is_present).any()
        reward = rewards @ self.spec.game.score_weights
        observation = self._joint(own, step.observation, status, rewards)
        return _State(own, is_present), PureStep(observation, reward, is_over & ~truncated.any(), is_over, step.info)

    def planning_step(self, key: jax.Array, own: Any, actions: Nest) -> tuple[Any, PureStep]:
        """Take a step from the game's own state, for a search.

        The state's random keys are replaced first, so that the search cannot see what they will draw. Its types stay,
        so that the search can keep states in arrays.
        """
        key, fresh = jax.random.split(key)
        own = getattr(self.game, "with_fresh_keys", with_fresh_keys)(fresh, own)
        state, step = self.step(key, _State(own, jnp.ones(len(self._agents), bool)), actions)
        return self.typed(state.own), step

    def as_bytes(self, own: Any) -> jax.Array:
        """A state as part of an observation, which reaches a policy in every loop."""
        leaves = [
            leaf.astype(jnp.uint8) if leaf.dtype == bool else leaf for leaf in self._layout.pack(Timed(own, None))
        ]
        return jnp.concatenate([jnp.ravel(jax.lax.bitcast_convert_type(leaf, jnp.uint8)) for leaf in leaves])

    def from_bytes(self, data: jax.Array) -> Any:
        def leaf(part: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            if like.dtype == bool:
                return part.reshape(like.shape) > 0
            width = (like.dtype.itemsize,) if like.dtype.itemsize > 1 else ()
            return jax.lax.bitcast_convert_type(part.reshape(*like.shape, *width), like.dtype)

        parts = jax.lax.split(data, self._sizes)
        return self._layout.unpack(tuple(map(leaf, parts, self._leaves))).state

    def checked(self, given: Any) -> Any:
        """A state that a user has brought. A library's own is first put in its adapter's form."""
        try:
            own = self.game.adopt(given) if hasattr(self.game, "adopt") else given
            fits = jax.tree.map(lambda like, leaf: like.shape == jnp.shape(leaf), self._layout.example.state, own)
        except (AttributeError, TypeError, ValueError):
            fits = False
        if not all(jax.tree.leaves(fits)):
            raise TroupeError(f"`state` must be one of {self._name}'s own, as its reset or step returns it.")
        return self.typed(own)

    def mover(self, own: Any) -> jax.Array:
        return self._acting(own, jnp.ones(len(self._agents), bool)).argmax()

    def typed(self, own: Any) -> Any:
        return self._layout.unpack(self._layout.pack(Timed(jax.tree.map(jnp.asarray, own), None))).state

    def _further_spaces(self) -> dict[str, Nest]:
        if not (self._has_world_state or self._plans):
            return {}
        key, more = jax.eval_shape(jax.random.key, 0), {}
        own, _ = jax.eval_shape(self.game.reset, key)
        if self._has_world_state:
            shapes = jax.eval_shape(self.game.world_state, own)  # type: ignore[attr-defined]
            more[WORLD_STATE] = jax.tree.map(lambda part: Space.of("Box", part.shape, np.float32), shapes)
        if self._plans:
            self._layout = layout = StateLayout(Timed(own, None))
            actions = {agent: nothing_seen(spec.action) for agent, spec in self._specs.items()}
            while layout.widen(
                Timed(jax.eval_shape(self.game.step, key, layout.example.state, actions)[0], None), self._name
            ):
                pass
            self._leaves = jax.eval_shape(layout.pack, layout.example)
            self._sizes = [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves]
            more[PLANNING_STATE] = Space.of("Box", (sum(self._sizes),), np.uint8, 0, 255)
        return more

    def _acting(self, own: Any, otherwise: jax.Array) -> jax.Array:
        acting = getattr(self.game, "acting", None)
        if not acting:
            return otherwise
        if not isinstance(flags := acting(own), Mapping):
            raise TroupeError(f"{self._name}: acting(state) must return a dict with a truth value for every agent.")
        return self._for_each("acting", flags, bool)

    def _joint(self, own: Any, seen: Any, status: jax.Array, rewards: jax.Array) -> Nest:
        try:
            parts = {agent: pick_parts(spec.observation, seen[agent]) for agent, spec in self._specs.items()}
        except (KeyError, IndexError, TypeError):
            raise TroupeError(f"{self._name} must give a dict with an observation for every agent.") from None
        observation = {AGENTS: parts, STATUS: status, REWARDS: rewards}
        if self._has_world_state:
            observation[WORLD_STATE] = self.game.world_state(own)  # type: ignore[attr-defined]
        return observation | ({PLANNING_STATE: self.as_bytes(self.typed(own))} if self._plans else {})

    def _for_each(self, what: str, value: Any, dtype: Any) -> jax.Array:
        """From a dict by agent, or from one value for all."""
        if isinstance(value, Mapping) and (missing := [agent for agent in self._agents if agent not in value]):
            keys = ", ".join(map(str, value))
            raise TroupeError(f"{self._name}: {what} has nothing for the agent {missing[0]}. Its keys are {keys:.200}.")
        values = [value[agent] if isinstance(value, Mapping) else value for agent in self._agents]
        if any(each is None or jnp.size(each) != 1 for each in values):
            raise TroupeError(f"{self._name}: {what} must be one number, or a dict with one for every agent.")
        return jnp.stack([jnp.asarray(each, dtype).reshape(()) for each in values])

    def _pair(self, result: Any, rule: str) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TroupeError(f"{self._name}: {rule}.")
        return result


class Solitaire:
    """An environment for one agent as a game of turns, so that its policy can plan."""

    takes_turns = True

    def __init__(self, env: Any) -> None:
        spec: Any = getattr(env, "spec", None)
        spaces = (
            (spec.observation, spec.action) if hasattr(spec, "action") else (env.observation_space, env.action_space)
        )
        self.observation_spaces, self.action_spaces = ({"player": each} for each in spaces)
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
