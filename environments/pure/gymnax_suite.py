"""gymnax's environments, MinAtar among them."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from ..spaces import Nest
from .protocol import PureStep

_NO_LIMIT = 2**31 - 1


def make_gymnax(task: str, arguments: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    """Arguments go to the environment's constructor, or else to its parameters."""
    gymnax = import_extra("gymnax", "gymnax", name)
    if task not in gymnax.registered_envs:
        hint = suggestion(name, [f"gymnax/{known}" for known in gymnax.registered_envs])
        raise TroupeError(f"gymnax has no environment '{task}'.{hint}")
    env, params = gymnax.make(task)
    defaults = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    own = {key: each.default for key, each in inspect.signature(type(env)).parameters.items()}
    for key, value in arguments.items():
        if key not in (known := defaults | own):
            raise TroupeError(f"env_args: {name} has no '{key}'.{suggestion(key, [*known, 'max_episode_steps'])}")
        if isinstance(value, str) and isinstance(known[key], int | float):
            raise TroupeError(f"env_args: {key} is the text '{value}', but {name} takes a value like {known[key]}.")
    if constructor := {key: arguments[key] for key in arguments.keys() & own.keys()}:
        env, params = gymnax.make(task, **constructor)
    return env, params.replace(**{key: arguments[key] for key in arguments.keys() - own.keys()})


class GymnaxEnvironment:
    """`made` is an environment, or one and its parameters."""

    time_limit = None  # it is among the parameters, since some observations tell the time left

    def __init__(self, made: Any, limit: int | None, name: str) -> None:
        env, params = made if isinstance(made, tuple) else (made, made.default_params)
        if limit:
            params = params.replace(max_steps_in_episode=_NO_LIMIT if limit < 0 else limit)
        self._env, self._params = env, params
        convert = import_extra("gymnax.environments.spaces", "gymnax", name).gymnax_space_to_gym_space
        self.observation_space = convert(env.observation_space(params))
        self.action_space = convert(env.action_space(params))
        plain = import_extra("gymnax.environments.environment", "gymnax", name).Environment
        # The public `step` computes a reset every time. Only what overrides it, as a wrapper does, needs it.
        self._is_plain = all(getattr(type(env), each, None) is getattr(plain, each) for each in ("reset", "step"))

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        observation, state = (self._env.reset_env if self._is_plain else self._env.reset)(key, self._params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        env, params = self._env, self._params
        if self._is_plain:
            observation, state, reward, terminated, info = env.step_env(key, state, action, params)
            return state, PureStep(observation, reward, terminated, env.is_truncated(state, params), info)
        following, state, reward, terminated, truncated, info = env.step(key, state, action, params)
        last = jnp.logical_or(terminated, truncated)
        observation = jax.tree.map(
            lambda final, other: jnp.where(last, final.reshape(other.shape), other),
            info["final_observation"],
            following,
        )
        return state, PureStep(observation, reward, terminated, truncated, info)
