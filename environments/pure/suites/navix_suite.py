"""Navix's gridworlds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...specs.spaces import Nest, Space
from ..protocol import PureStep
from .shapes import spaces_of
from .wrappers import NO_LIMIT

_PARTIAL_VIEWS = ("categorical_first_person", "symbolic_first_person", "rgb_first_person")


class NavixEnvironment:
    """Its observations are read by their shapes, since they leave the categories that Navix declares."""

    time_limit = None  # its own is a truncation

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        self._env = env.replace(max_steps=NO_LIMIT if limit < 0 else limit) if limit else env
        sees_all = getattr(env.observation_fn, "__name__", None) not in _PARTIAL_VIEWS
        self.hidden = None if sees_all else "the grid beyond the agent's view"
        self._reset = jax.jit(lambda key: self._env.reset(key), inline=True)
        self.observation_space = spaces_of(jax.eval_shape(lambda: self._reset(jax.random.key(0))).observation)
        self.action_space = Space.of("Discrete", (), np.int32, 0, len(env.action_set) - 1)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        timestep = self._reset(key)
        return timestep, timestep.observation

    def step(self, key: jax.Array, timestep: Any, action: Nest) -> tuple[Any, PureStep]:
        # Navix resets after an episode's last step. With a constant step type, that branch is never computed.
        step = self._env.step(timestep.replace(step_type=jnp.zeros((), timestep.step_type.dtype)), action)
        return step, PureStep(step.observation, step.reward, step.is_termination(), step.is_truncation(), step.info)
