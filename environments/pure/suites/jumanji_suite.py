"""Adapters for Jumanji's tasks."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError, import_extra
from ...specs.spaces import MASK, Nest, Space
from ...suites.registry import check_arguments
from ..protocol import PureStep
from ..wrappers import with_attribute, without_resets
from .adapter import NO_LIMIT, Adapter, discrete, fact_about, task_of

_HIDDEN = {"Minesweeper": "its mines", "RobotWarehouse": "the shelves beyond the robots' sensors"}
# For each task that pays its agents apart, these parts of the observation have a row for each agent.
_PER_AGENT = {
    "Connector": ("action_mask",),
    "LevelBasedForaging": ("action_mask", "agents_view"),
    "SearchAndRescue": ("positions", "searcher_views"),
}


def make_jumanji(name: str, arguments: Mapping[str, Any], limit: int | None) -> Any:
    jumanji = import_extra("jumanji", "jumanji", name)
    task = task_of(name, jumanji.registered_environments())
    registered = jumanji.registration._REGISTRY[task]  # Nothing public tells an id's arguments.
    kind = jumanji.registration.load(registered.entry_point)
    if limit not in (None, NO_LIMIT) and "time_limit" in inspect.signature(kind).parameters:
        arguments = {**arguments, "time_limit": limit}  # Some tasks size their arrays by it.
    check_arguments(kind, {**registered.kwargs, **arguments}, name)
    return jumanji.make(task, **arguments)


def adapt_jumanji(env: Any, limit: int | None, name: str) -> Adapter:
    return (JumanjiGame if env.reward_spec.shape else JumanjiEnvironment)(env, limit, name)


class JumanjiEnvironment(Adapter):
    """Takes each step with the time limit, and again without it to see whether the episode ends anyway.

    Most tasks report their limit as a termination, and some scale their rewards by it. The compiler shares what the
    two steps have in common.
    """

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        if limit and type(env.unwrapped).__name__ == "MMST" and limit > env.unwrapped.time_limit:
            raise TroupeError(
                f"{name} has a state that is sized by its time limit of {env.unwrapped.time_limit}, so "
                "max_episode_steps cannot lift it. Make it with a larger time_limit."
            )
        self.time_limit = limit or getattr(env, "time_limit", None)
        self.hidden = fact_about(env, "jumanji", _HIDDEN)
        self.observation_space, self.action_space = _observed(env.observation_spec), _action_space(env.action_spec)
        env = without_resets(env, name)
        self._env = with_attribute(env, "time_limit", limit) if limit else env
        self._unlimited = with_attribute(env, "time_limit", NO_LIMIT) if hasattr(env, "time_limit") else None
        self._combined: tuple[int, ...] = ()  # the sizes of the choices that have become one
        mask = self.observation_space.get(MASK) if isinstance(self.observation_space, dict) else None
        if isinstance(mask, Space) and not env.reward_spec.shape and self.action_space.kind == "MultiDiscrete":
            self._fit_choices(mask.shape, name)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state, step = self._env.reset(jax.random.key_data(key))  # Tasks keep the key in their state, as raw numbers.
        return state, self._observation(step)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        if self._combined:
            action = jnp.stack(jnp.unravel_index(action, self._combined))
        after, step = self._env.step(state, action)
        unlimited = self._unlimited.step(state, action)[1] if self._unlimited else step
        terminated = step.last() & unlimited.last() & (unlimited.discount == 0).all()
        truncated = step.last() & ~terminated
        return after, PureStep(self._observation(step), step.reward, terminated, truncated, step.extras or {})

    def with_fresh_keys(self, key: jax.Array, state: Any) -> Any:
        """Replaces `state.key` for a search. It is raw numbers, so its type does not show that it is a key."""
        own = getattr(state, "key", None)
        return jax.tree.map(lambda leaf: jax.random.key_data(key) if leaf is own else leaf, state)

    def _fit_choices(self, mask_shape: tuple[int, ...], name: str) -> None:
        """Makes several choices one, where the mask has an entry for each of their combinations."""
        declared = self.action_space
        if mask_shape == tuple(declared.categories.ravel()):
            if mask_shape == (2, 2):
                raise TroupeError(f"{name}: a mask of shape (2, 2) may be for each choice, or each pair. Flatten it.")
            self._combined, count = mask_shape, math.prod(mask_shape)
            self.observation_space[MASK] = Space.of("MultiBinary", (count,), bool, 0, 1)
            self.action_space = discrete(count)
        elif mask_shape[:-1] == declared.shape and (declared.categories > mask_shape[-1]).all():
            last = declared.low + mask_shape[-1] - 1  # MultiCVRP declares one choice more than it has.
            self.action_space = Space.of("MultiDiscrete", declared.shape, declared.dtype, declared.low, last)

    def _observation(self, step: Any) -> Nest:
        observation = _as_dicts(self.observation_space, step.observation)
        return observation | {MASK: observation[MASK].ravel()} if self._combined else observation


class JumanjiGame(JumanjiEnvironment):
    """Plays a task with a reward for each agent. Each observes its row of the parts that have one, and all others."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        super().__init__(env, limit, name)
        (count,), spaces = env.reward_spec.shape, self.observation_space
        self._agents = [f"agent_{row}" for row in range(count)]
        self._parts: Any = getattr(env, "per_agent_observations", fact_about(env, "jumanji", _PER_AGENT))
        fitting = [key for key, space in spaces.items() if isinstance(space, Space) and space.shape[:1] == (count,)]
        if self._parts is None or not set(self._parts) <= set(fitting):
            raise TroupeError(
                f"{name} has a reward for each of {count} agents, and Troupe must know which parts of its observation "
                f"have a row for each. Set its `per_agent_observations` to a list of those, from among {fitting}."
            )
        own = spaces | {key: _one_row(spaces[key]) for key in self._parts}
        self.observation_spaces = dict.fromkeys(self._agents, own)
        self.action_spaces = dict.fromkeys(self._agents, _one_row(self.action_space))

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state, step = super().step(key, state, jnp.stack([action[agent] for agent in self._agents]))
        return state, step._replace(reward=dict(zip(self._agents, jnp.asarray(step.reward), strict=True)))

    def _observation(self, step: Any) -> Nest:
        whole = super()._observation(step)
        return {agent: whole | {key: whole[key][row] for key in self._parts} for row, agent in enumerate(self._agents)}


def _one_row(space: Space) -> Space:
    kind = "Discrete" if space.kind == "MultiDiscrete" and len(space.shape) == 1 else space.kind
    return Space.of(kind, space.shape[1:], space.dtype, space.low.min(axis=0), space.high.max(axis=0))


def _observed(spec: Any) -> Nest:
    """Returns spaces of floats. Whole numbers often leave the range of categories that Jumanji declares."""
    if not hasattr(spec, "shape"):
        return {key: _observed(part) for key, part in spec._specs.items()}  # Nothing public lists the parts.
    bounds = (spec.minimum, spec.maximum) if hasattr(spec, "minimum") else ()
    return Space.of("Box", spec.shape, np.float32, *bounds)


def _action_space(spec: Any) -> Space:
    kind = "Box" if np.dtype(spec.dtype).kind == "f" else "MultiDiscrete" if spec.shape else "Discrete"
    bounds = (spec.minimum, spec.maximum) if hasattr(spec, "minimum") else ()
    return Space.of(kind, spec.shape, spec.dtype, *bounds)


def _as_dicts(spaces: Nest, value: Any) -> Nest:
    if not isinstance(spaces, dict):
        return value
    parts = {key: value[key] if isinstance(value, dict) else getattr(value, key) for key in spaces}
    return {key: _as_dicts(spaces[key], part) for key, part in parts.items()}
