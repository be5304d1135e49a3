"""gymnax's environments, MinAtar among them."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax

from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from ..conversion import make_spec
from ..spaces import Nest
from .protocol import PureStep


def make_gymnax(task: str, arguments: Mapping[str, Any]) -> "GymnaxEnvironment":
    """Arguments go to the environment's constructor, or else to its parameters."""
    name = f"gymnax/{task}"
    gymnax = import_extra("gymnax", "gymnax", name)
    if task not in gymnax.registered_envs:
        hint = suggestion(name, [f"gymnax/{known}" for known in gymnax.registered_envs])
        raise TroupeError(f"gymnax has no environment '{task}'.{hint}")
    env, params = gymnax.make(task)
    accepted = inspect.signature(type(env)).parameters
    if own := {key: value for key, value in arguments.items() if key in accepted}:
        env, params = gymnax.make(task, **own)
    fields = [field.name for field in dataclasses.fields(params)]
    changes = {
        key.replace("max_episode_steps", "max_steps_in_episode"): arguments[key] for key in arguments - own.keys()
    }
    if unknown := sorted(changes.keys() - fields):
        raise TroupeError(f"env_args: {name} has no '{unknown[0]}'.{suggestion(unknown[0], [*accepted, *fields])}")
    return GymnaxEnvironment(env, params.replace(**changes), name)


class GymnaxEnvironment:
    def __init__(self, env: Any, params: Any, name: str) -> None:
        self._env, self._params = env, params
        convert = import_extra("gymnax.environments.spaces", "gymnax", name).gymnax_space_to_gym_space
        self.spec = make_spec(convert(env.observation_space(params)), convert(env.action_space(params)), name)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        observation, state = self._env.reset_env(key, self._params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        """gymnax's own `step` would compute a reset every time."""
        observation, state, reward, terminated, info = self._env.step_env(key, state, action, self._params)
        return state, PureStep(observation, reward, terminated, self._env.is_truncated(state, self._params), info)
