"""Brax's physics tasks."""

import contextlib
import io
import sys
import types
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...specs.spaces import Nest
from ...suites.registry import check_arguments, hiding_mujoco_deprecations
from ..protocol import PureStep
from .brax_interface import BraxInterface
from .wrappers import NO_LIMIT, usable_layers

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


class BraxEnvironment(BraxInterface):
    """A step's `info` holds the task's metrics."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        layers = usable_layers(env, name)
        env, limiting = layers[0], [each for each in layers if type(each).__name__ == "EpisodeWrapper"]
        self.time_limit = limit or (None if limiting else _EPISODE_LENGTH)
        for wrapper in limiting if limit else []:  # it stays, since it may also repeat actions
            wrapper.episode_length = NO_LIMIT
        if getattr(getattr(env, "sys", None), "enable_fluid", False):
            _mend_fluid_forces()
        super().__init__(env)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state = self._env.step(state, action)
        truncated = state.info.get("truncation", 0) > 0
        return state, PureStep(state.obs, state.reward, (state.done > 0) ^ truncated, truncated, dict(state.metrics))

    def render(self, state: Any) -> np.ndarray:
        return self._env.render([state.pipeline_state])[0]


def _mend_fluid_forces() -> None:
    """Brax 0.14 passes `clip` an argument that JAX has since renamed. Only that module's view of JAX is changed."""

    def clip(values: jax.Array, *bounds: Any, a_min: Any = None, **named: Any) -> jax.Array:
        return jnp.clip(values, *bounds, **named | ({} if a_min is None else {"min": a_min}))

    if fluid := sys.modules.get("brax.fluid"):
        vars(fluid)["jp"] = types.SimpleNamespace(**vars(jnp) | {"clip": clip})
