"""MuJoCo Playground's tasks."""

import contextlib
import copy
import functools
import io
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...specs.spaces import Nest
from ..parameters import Params, by_name, floats_in, with_floats
from ..protocol import PureStep
from .brax_interface import BraxInterface
from .wrappers import NO_LIMIT, with_attribute

_MENAGERIE = "https://github.com/google-deepmind/mujoco_menagerie"


def make_playground(task: str, arguments: Mapping[str, Any], name: str) -> Any:
    """`arguments` are fields of the task's config, with dots in those that are nested."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints which optional back ends it lacks
        playground = import_extra("mujoco_playground", "playground", name)
    registry, assets = playground.registry, playground._src.mjx_env  # nothing public says where the robots are kept
    if task not in registry.ALL_ENVS:
        known = [f"playground/{each}" for each in registry.ALL_ENVS]
        raise TroupeError(f"MuJoCo Playground has no task '{task}'.{suggestion(name, known)}")
    if task not in playground.dm_control_suite.ALL_ENVS and not assets.MENAGERIE_PATH.exists():
        raise TroupeError(
            f"{name} needs the robots of MuJoCo Menagerie, which Playground would download from {_MENAGERIE} into "
            f"{assets.MENAGERIE_PATH}. Troupe downloads nothing. To fetch them once, run "
            f"""`python -c "import mujoco_playground; mujoco_playground.registry.load('{task}')"`."""
        )
    config = registry.get_default_config(task)
    fields = by_name(config.to_dict(), is_leaf=lambda value: not isinstance(value, dict))
    if unknown := [key for key in arguments if key not in fields]:
        raise TroupeError(f"{name} has no argument '{unknown[0]}'.{suggestion(unknown[0], fields)}")
    try:
        config.update_from_flattened_dict({"impl": "jax", **arguments})  # its own default, Warp, is for GPUs alone
    except TypeError as error:
        raise TroupeError(f"env_args do not fit {name}: {error}") from None
    _mend_reacher(playground.dm_control_suite.reacher)
    return registry.load(task, config)


def _mend_reacher(module: types.ModuleType) -> None:
    """Playground 0.2 compares MuJoCo's version as text, and so takes 3.11 for older than 3.3. Only that module's view
    of MuJoCo is changed.
    """
    if hasattr(module, "mujoco"):
        vars(module)["mujoco"] = types.SimpleNamespace(**vars(module.mujoco) | {"__version__": "3.3.0"})


def _randomizer_of(name: str) -> Any:
    playground, task = import_extra("mujoco_playground", "playground", name), name.removeprefix("playground/")
    with contextlib.redirect_stdout(io.StringIO()):  # it prints where there is none
        return playground.registry.get_domain_randomizer(task)


class PlaygroundEnvironment(BraxInterface):
    """A step's `info` holds the task's metrics.

    Playground leaves the config's `episode_length` and `action_repeat` to its training wrapper, so Troupe applies them.
    """

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        if env.unwrapped is not env and "Brax" in type(env).__name__:
            raise TroupeError(f"{name} is wrapped in {type(env).__name__}. Troupe batches and resets by itself.")
        config = copy.deepcopy(env.unwrapped._config)
        if limit and "episode_length" in config:  # Some tasks count their steps by it, and observe the count.
            config.episode_length = NO_LIMIT if limit < 0 else limit
        super().__init__(with_attribute(env, "_config", config))
        if randomize := _randomizer_of(name):
            self.own_randomizer = functools.partial(self._draw_as_playground_does, randomize)
        self.time_limit, self.action_repeat = limit or config.get("episode_length"), config.get("action_repeat", 1)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state = self._env.step(state, action)
        return state, PureStep(state.obs, state.reward, state.done > 0, False, dict(state.metrics))

    def all_params(self) -> Params:
        """Those of its `mjx.Model`."""
        return floats_in(self._env.mjx_model)

    def with_params(self, params: Params) -> "PlaygroundEnvironment":
        model = with_floats(self._env.mjx_model, params)
        twin = copy.copy(self)
        twin._env = with_attribute(self._env, "_mjx_model", model)  # as Playground's own wrapper does
        twin._reset = twin._env.reset
        return twin

    def _draw_as_playground_does(self, randomize: Any, key: jax.Array, params: Params) -> Params:
        """Its randomisers take a batch of keys, and give the axis of that batch for each array that they change."""
        model, axes = randomize(with_floats(self._env.mjx_model, params), key[None])
        drawn = floats_in(model)
        return {name: drawn[name][0] for name in by_name(axes)}

    def render(self, state: Any) -> np.ndarray:
        return self._env.render([state])[0]
