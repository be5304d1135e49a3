"""Adapters for Brax, and for MuJoCo Playground, whose tasks have the same interface."""

import copy
import functools
import sys
import types
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError, import_extra, suggestion
from ...host.wrappers import layers_of
from ...specs.spaces import Nest, Space
from ...suites.registry import check_arguments, hiding_mujoco_deprecations
from ..parameters import Params, by_name, floats_in, with_floats
from ..protocol import PureStep
from ..wrappers import with_attribute, without_resets
from .adapter import NO_LIMIT, Adapter, making, spaces_of, task_of

_EPISODE_LENGTH = 1000  # as in `brax.envs.create`
_MENAGERIE = "https://github.com/google-deepmind/mujoco_menagerie"


def make_brax(name: str, arguments: Mapping[str, Any]) -> Any:
    with making(name, arguments), warnings.catch_warnings(action="ignore"):  # It warns that MJX is better maintained.
        tasks = import_extra("brax.envs", "brax", name)._envs  # Nothing public lists them.
        check_arguments(kind := tasks[task_of(name, tasks)], arguments, name)
        with hiding_mujoco_deprecations():
            return kind(**arguments)


def make_playground(name: str, arguments: Mapping[str, Any]) -> Any:
    """Makes a task. `arguments` are fields of its config, with dots in the names of nested ones."""
    with making(name, arguments):
        playground = import_extra("mujoco_playground", "playground", name)
        task = task_of(name, playground.registry.ALL_ENVS)
        robots = playground._src.mjx_env.MENAGERIE_PATH  # Nothing public says where they are kept.
        if task not in playground.dm_control_suite.ALL_ENVS and not robots.exists():
            raise TroupeError(
                f"{name} needs the robots of MuJoCo Menagerie, which Playground would download from {_MENAGERIE} into "
                f"{robots}. Troupe downloads nothing. To fetch them once, run "
                f"""`python -c "import mujoco_playground; mujoco_playground.registry.load('{task}')"`."""
            )
        config = playground.registry.get_default_config(task)
        fields = by_name(config.to_dict(), is_leaf=lambda value: not isinstance(value, dict))
        if unknown := [key for key in arguments if key not in fields]:
            raise TroupeError(f"{name} has no argument '{unknown[0]}'.{suggestion(unknown[0], fields)}")
        config.update_from_flattened_dict({"impl": "jax", **arguments})  # Its own default, Warp, needs a GPU.
    # Playground 0.2 compares MuJoCo's version as text, and so takes 3.11 for older than 3.3.
    _mend(playground.dm_control_suite.reacher, "mujoco", __version__="3.3.0")
    return playground.registry.load(task, config)


class _Physics(Adapter):
    """Steps a task whose state holds its observation and reward. A step's `info` holds the task's metrics."""

    def __init__(self, env: Any) -> None:
        self._env, self.reset = env, jax.jit(self._reset, inline=True)
        self.observation_space = spaces_of(self.reset.eval_shape(jax.random.key(0))[1])
        self.action_space = Space.of("Box", (env.action_size,), np.float32, -1, 1)
        self.metadata = {"render_fps": 1 / float(env.dt)} if hasattr(env, "dt") else {}

    def _reset(self, key: jax.Array, params: Params | None = None) -> tuple[Any, Nest]:
        state = self._env_with(params).reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Nest, params: Params | None = None) -> tuple[Any, PureStep]:
        state = self._env_with(params).step(state, action)
        truncated = state.info.get("truncation", 0) > 0  # Brax's EpisodeWrapper sets this.
        return state, PureStep(state.obs, state.reward, (state.done > 0) ^ truncated, truncated, dict(state.metrics))

    def _env_with(self, params: Params | None) -> Any:
        """Returns the task with these arrays in its model, as Playground's own randomising wrapper does."""
        if params is None:
            return self._env
        return with_attribute(self._env, "_mjx_model", with_floats(self._env.mjx_model, params))


class BraxEnvironment(_Physics):
    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        env = without_resets(env, name)
        limiting = [each for each in layers_of(env) if type(each).__name__ == "EpisodeWrapper"]
        self.time_limit = limit or (None if limiting else _EPISODE_LENGTH)
        for wrapper in limiting if limit else []:  # The wrapper stays, since it may also repeat actions.
            wrapper.episode_length = NO_LIMIT
        # Brax 0.14's fluid forces pass `clip` an argument that JAX has since renamed.
        _mend(sys.modules.get("brax.fluid"), "jp", clip=_clip)
        super().__init__(env)

    def render(self, state: Any) -> np.ndarray:
        return self._env.render([state.pipeline_state])[0]


class PlaygroundEnvironment(_Physics):
    """Applies the config's `episode_length` and `action_repeat`, which Playground leaves to its training wrapper."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        if env.unwrapped is not env and "Brax" in type(env).__name__:
            raise TroupeError(f"{name} is wrapped in {type(env).__name__}. Troupe batches and resets by itself.")
        config = copy.deepcopy(env.unwrapped._config)
        if limit and "episode_length" in config:  # Some tasks count their steps by it, and observe the count.
            config.episode_length = limit
        self.time_limit, self.action_repeat = limit or config.get("episode_length"), config.get("action_repeat", 1)
        super().__init__(with_attribute(env, "_config", config))
        with making(name, {}):
            registry = import_extra("mujoco_playground", "playground", name).registry
            randomize = registry.get_domain_randomizer(name.removeprefix("playground/"))
        self.own_randomizer = randomize and functools.partial(self._draw_with, randomize)

    def all_params(self) -> Params:
        return floats_in(self._env.mjx_model)

    def _draw_with(self, randomize: Any, key: jax.Array, params: Params) -> Params:
        """Calls a randomiser of Playground's. It takes a batch of keys, and names an axis for each array it changes."""
        model, axes = randomize(with_floats(self._env.mjx_model, params), key[None])
        drawn = floats_in(model)
        return {name: drawn[name][0] for name in by_name(axes)}

    def render(self, state: Any) -> np.ndarray:
        return self._env.render([state])[0]


def _mend(module: types.ModuleType | None, imported: str, **changes: Any) -> None:
    """Changes what one module sees of a library that it has imported. Other modules are not affected."""
    if library := getattr(module, imported, None):
        setattr(module, imported, types.SimpleNamespace(**vars(library) | changes))


def _clip(values: jax.Array, *bounds: Any, a_min: Any = None, **named: Any) -> jax.Array:
    return jnp.clip(values, *bounds, **named | ({} if a_min is None else {"min": a_min}))
