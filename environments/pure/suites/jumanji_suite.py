"""Jumanji's environments."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...specs.spaces import MASK, Nest, Space
from ...suites.registry import check_arguments
from ..protocol import PureStep
from .facts import fact_about
from .wrappers import NO_LIMIT, usable_layers

_HIDDEN = {"Minesweeper": "its mines", "RobotWarehouse": "the shelves beyond the robots' sensors"}
# For each task that pays its agents apart, the parts of the observation that have a row for each agent.
_PER_AGENT = {
    "Connector": ("action_mask",),
    "LevelBasedForaging": ("action_mask", "agents_view"),
    "SearchAndRescue": ("positions", "searcher_views"),
}


def make_jumanji(task: str, arguments: Mapping[str, Any], name: str, limit: int | None = None) -> Any:
    jumanji = import_extra("jumanji", "jumanji", name)
    if task not in jumanji.registered_environments():
        hint = suggestion(name, [f"jumanji/{known}" for known in jumanji.registered_environments()])
        raise TroupeError(f"jumanji has no environment '{task}'.{hint}")
    registered = jumanji.registration._REGISTRY[task]  # nothing public tells an id's arguments
    kind = jumanji.registration.load(registered.entry_point)
    if limit and limit > 0 and "time_limit" in inspect.signature(kind).parameters:  # some size arrays by it
        arguments = {**arguments, "time_limit": limit}
    check_arguments(kind, {**registered.kwargs, **arguments}, name)
    return jumanji.make(task, **arguments)


def adapt_jumanji(env: Any, limit: int | None, name: str) -> "JumanjiEnvironment | JumanjiGame":
    whole = JumanjiEnvironment(env, limit, name)
    if not env.reward_spec.shape:
        return whole
    (count,), spaces = env.reward_spec.shape, whole.observation_space
    parts = getattr(env, "per_agent_observations", fact_about(env, "jumanji", _PER_AGENT))
    fitting = [key for key, space in spaces.items() if isinstance(space, Space) and space.shape[:1] == (count,)]
    if parts is None or not set(parts) <= set(fitting):
        raise TroupeError(
            f"{name} has a reward for each of {count} agents, and Troupe must know which parts of its observation have "
            f"a row for each. Set its `per_agent_observations` to a list of those, from among {fitting}."
        )
    return JumanjiGame(whole, count, parts)


class JumanjiEnvironment:
    """Most of them report their time limit as a termination, and some scale their rewards by it. So each step is
    taken with the limit, and again without it to see whether it ends the episode anyway. The compiler shares what the
    two have in common.

    Where a mask has an entry for each combination of several choices, they become one choice among those.
    """

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        self.time_limit = limit or getattr(env, "time_limit", None)
        self.hidden = fact_about(env, "jumanji", _HIDDEN)
        self.observation_space, self.action_space = _observed(env.observation_spec), _chosen(env.action_spec)
        _check_room(env, limit, name)
        self._env = _with_time_limit(env, limit, name)
        self._unlimited = _with_time_limit(env, -1, name) if hasattr(env, "time_limit") else None
        self._combined: tuple[int, ...] = ()
        mask = self.observation_space.get(MASK) if isinstance(self.observation_space, dict) else None
        if isinstance(mask, Space) and not env.reward_spec.shape and self.action_space.kind == "MultiDiscrete":
            self._fit_choices(mask.shape, name)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state, step = self._env.reset(jax.random.key_data(key))  # they keep it in their state, as raw numbers
        return state, self._observation(step)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        if self._combined:
            action = jnp.stack(jnp.unravel_index(action, self._combined))
        before, (state, step) = state, self._env.step(state, action)
        unlimited = self._unlimited.step(before, action)[1] if self._unlimited else step
        terminated = step.last() & unlimited.last() & (unlimited.discount == 0).all()
        truncated = step.last() & ~terminated
        return state, PureStep(self._observation(step), step.reward, terminated, truncated, step.extras or {})

    def with_fresh_keys(self, key: jax.Array, state: Any) -> Any:
        """Jumanji draws from `state.key`, which is raw numbers, and so cannot be told from the rest by its type."""
        own = getattr(state, "key", None)
        return jax.tree.map(lambda leaf: jax.random.key_data(key) if leaf is own else leaf, state)

    def _fit_choices(self, mask_shape: tuple[int, ...], name: str) -> None:
        declared = self.action_space
        if mask_shape == tuple(declared.categories.ravel()):
            if mask_shape == (2, 2):
                raise TroupeError(f"{name}: a mask of shape (2, 2) may be for each choice, or each pair. Flatten it.")
            self._combined, count = mask_shape, math.prod(mask_shape)
            self.observation_space[MASK] = Space.of("MultiBinary", (count,), bool, 0, 1)
            self.action_space = Space.of("Discrete", (), np.int32, 0, count - 1)
        elif mask_shape[:-1] == declared.shape and (declared.categories > mask_shape[-1]).all():
            last = declared.low + mask_shape[-1] - 1  # MultiCVRP declares one choice more than it has
            self.action_space = Space.of("MultiDiscrete", declared.shape, declared.dtype, declared.low, last)

    def _observation(self, step: Any) -> Nest:
        observation = _as_dicts(self.observation_space, step.observation)
        return observation | {MASK: observation[MASK].ravel()} if self._combined else observation


class JumanjiGame:
    """A task with a reward for each agent. Each gets its own row of the parts that have one, and all of the others."""

    def __init__(self, whole: JumanjiEnvironment, count: int, by_agent: Sequence[str]) -> None:
        self._whole, self.time_limit, self._agents = whole, whole.time_limit, [f"agent_{row}" for row in range(count)]
        spaces, self._by_agent = whole.observation_space, by_agent
        own = spaces | {key: _one_row(spaces[key]) for key in self._by_agent}
        self.observation_spaces = dict.fromkeys(self._agents, own)
        self.action_spaces = dict.fromkeys(self._agents, _one_row(whole.action_space))

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state, observation = self._whole.reset(key)
        return state, self._shared_out(observation)

    def step(self, key: jax.Array, state: Any, actions: Nest) -> tuple[Any, PureStep]:
        state, step = self._whole.step(key, state, jnp.stack([actions[agent] for agent in self._agents]))
        rewards = dict(zip(self._agents, jnp.asarray(step.reward), strict=True))
        return state, step._replace(observation=self._shared_out(step.observation), reward=rewards)

    def _shared_out(self, observation: Nest) -> Nest:
        return {
            agent: observation | {key: observation[key][row] for key in self._by_agent}
            for row, agent in enumerate(self._agents)
        }


def _one_row(space: Space) -> Space:
    kind = "Discrete" if space.kind == "MultiDiscrete" and len(space.shape) == 1 else space.kind
    return Space.of(kind, space.shape[1:], space.dtype, space.low.min(axis=0), space.high.max(axis=0))


def _observed(spec: Any) -> Nest:
    """Whole numbers are read as numbers too, since they often leave the range of categories that they declare."""
    if not hasattr(spec, "shape"):
        return {key: _observed(part) for key, part in spec._specs.items()}
    bounds = (spec.minimum, spec.maximum) if hasattr(spec, "minimum") else ()
    return Space.of("Box", spec.shape, np.float32, *bounds)


def _chosen(spec: Any) -> Space:
    kind = "Box" if np.dtype(spec.dtype).kind == "f" else "MultiDiscrete" if spec.shape else "Discrete"
    bounds = (spec.minimum, spec.maximum) if hasattr(spec, "minimum") else ()
    return Space.of(kind, spec.shape, spec.dtype, *bounds)


def _as_dicts(spaces: Nest, value: Any) -> Nest:
    if not isinstance(spaces, dict):
        return value
    return {
        key: _as_dicts(part, value[key] if isinstance(value, dict) else getattr(value, key))
        for key, part in spaces.items()
    }


def _check_room(env: Any, limit: int | None, name: str) -> None:
    core = env.unwrapped
    if type(core).__name__ == "MMST" and limit and not 0 < limit <= core.time_limit:
        raise TroupeError(
            f"{name} has a state that is sized by its time limit of {core.time_limit}, so max_episode_steps cannot "
            "lift it. Make it with a larger time_limit."
        )


def _with_time_limit(env: Any, limit: int | None, name: str) -> Any:
    layers = usable_layers(env, name)
    for layer in layers:
        if limit and "time_limit" in vars(layer):
            layer.time_limit = NO_LIMIT if limit < 0 else limit
    return layers[0]
