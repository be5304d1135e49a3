"""Brax's physics tasks."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from ..registry import check_arguments, hiding_mujoco_deprecations
from ..spaces import Nest, Space
from .protocol import PureStep

_EPISODE_LENGTH = 1000  # as in `brax.envs.create`


def make_brax(task: str, arguments: Mapping[str, Any], name: str) -> Any:
    # It prints which optional back ends it lacks, and warns that MJX is better kept.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        envs = import_extra("brax.envs", "brax", name)
        tasks = envs._envs  # nothing public lists them
        if task not in tasks:
            raise TroupeError(f"brax has no task '{task}'.{suggestion(name, [f'brax/{known}' for known in tasks])}")
        check_arguments(tasks[task], arguments, name)
        try:
            with hiding_mujoco_deprecations():
                return tasks[task](**arguments)
        except (TypeError, ValueError) as error:  # what a task does not take itself, it passes on
            if not arguments:
                raise
            raise TroupeError(f"env_args do not fit {name}: {error}") from None


class BraxEnvironment:
    """A step's `info` holds the task's metrics."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        if type(env).__name__ == "AutoResetWrapper":  # it would hide an episode's last observation
            env = env.env
        layers = _layers(env)
        if unwanted := next((each for each in layers if "Vmap" in each or "AutoReset" in each), None):
            raise TroupeError(f"{name}: Troupe batches and resets environments itself. Leave out {unwanted}.")
        self.time_limit = limit or (None if "EpisodeWrapper" in layers else _EPISODE_LENGTH)
        self._env, self._reset = env, jax.jit(env.reset, inline=True)
        observation = jax.eval_shape(lambda: self._reset(jax.random.key(0))).obs
        self.observation_space = jax.tree.map(lambda part: Space.of("Box", part.shape, np.float32), observation)
        self.action_space = Space.of("Box", (env.action_size,), np.float32, -1, 1)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state = self._reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state = self._env.step(state, action)
        truncated = state.info.get("truncation", 0) > 0
        return state, PureStep(state.obs, state.reward, (state.done > 0) ^ truncated, truncated, dict(state.metrics))


def _layers(env: Any) -> list[str]:
    return [type(env).__name__, *(_layers(env.env) if "env" in vars(env) else [])]
