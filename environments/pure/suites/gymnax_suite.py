"""Adapters for gymnax, and for Craftax, which follows gymnax's interface as it was before 1.0."""

import dataclasses
import inspect
import operator
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from ....runtime.errors import TroupeError, import_extra, suggestion
from ....runtime.imports import deferring
from ...host.wrappers import layers_of
from ...specs.spaces import Nest
from ..parameters import Params, floats_in, with_floats
from ..protocol import PureStep
from ..wrappers import without_resets
from .adapter import NO_LIMIT, Adapter, fact_about, task_of

_BASE_MODULES = ("gymnax.environments.environment", "craftax.environment_base.environment_bases")
# CartPole stores these parameters beside the two that each is computed from, and does not keep them in step.
_DERIVED_IN_CARTPOLE = {
    "total_mass": (operator.add, "masscart", "masspole"),
    "polemass_length": (operator.mul, "masspole", "length"),
}
# These parameters reach no observation, reward or ending.
_WITHOUT_EFFECT = {
    "Acrobot": ("link_length_2",),
    "MinAsterix": ("shot_cool_down",),
    "MinSeaquest": ("ramp_interval", "enemy_move_interval"),
    **dict.fromkeys(("SimpleBandit", "MNISTBandit"), ("optimal_return",)),
}
_HIDDEN = {
    **dict.fromkeys(("BernoulliBandit", "GaussianBandit"), "which arm pays more"),
    **dict.fromkeys(("MetaMaze", "PointRobot"), "its goal"),
    "MNISTBandit": "the image's label",
    "MemoryChain": "the bits that are to be remembered",
}


def make_gymnax(name: str, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """Makes a task and its parameters. Each argument goes to the task's constructor, or else to the parameters."""
    with deferring("seaborn"):  # It takes longer to import than JAX, and gymnax uses it only to draw.
        gymnax = import_extra("gymnax", "gymnax", name)
    task = task_of(name, gymnax.registered_envs)
    env, params = gymnax.make(task)
    own = {key: each.default for key, each in inspect.signature(type(env)).parameters.items()}
    known = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)} | own
    for key, value in arguments.items():
        if key not in known:
            raise TroupeError(f"env_args: {name} has no '{key}'.{suggestion(key, [*known, 'max_episode_steps'])}")
        if isinstance(value, str) and isinstance(known[key], int | float):
            raise TroupeError(f"env_args: {key} is the text '{value}', but {name} takes a value like {known[key]}.")
    if constructor := {key: arguments[key] for key in arguments.keys() & own.keys()}:
        env, params = gymnax.make(task, **constructor)
    return env, _replace(params, {key: arguments[key] for key in arguments.keys() - own.keys()})


class GymnaxEnvironment(Adapter):
    """Takes an environment, or one and its parameters.

    gymnax's `step` resets, which costs time and hides an episode's last observation from wrappers. So a copy of the
    environment gets a `step` that does not reset, and the wrappers call that.
    """

    limit_field = "max_steps_in_episode"

    def __init__(self, made: Any, limit: int | None, name: str) -> None:
        env, params = made if isinstance(made, tuple) else (made, getattr(made, "default_params", None))
        if hasattr(env, "num_agents"):
            raise TroupeError(f"{name} is for several agents, and Troupe trains one. Write a PureEnvironment for it.")
        self._env, self._name = without_resets(env, name), name
        self.hidden = self.hidden or fact_about(env, "gymnax", _HIDDEN)
        self._derived = fact_about(env, "gymnax", {"CartPole": _DERIVED_IN_CARTPOLE}) or {}
        params = self._with_derived(env.default_params, params) if self._derived else params
        *_, task = layers = list(layers_of(self._env))
        self._without_effect = _WITHOUT_EFFECT.get(type(task).__name__, ()) if _is_gymnaxs_own(task) else ()
        for key in self._without_effect:
            if getattr(params, key) != (default := getattr(task.default_params, key)):
                raise TroupeError(f"{name} never uses {key}, so changing it would do nothing. Leave it at {default}.")
        # The limit goes among the parameters, since some observations tell the time left.
        self._has_limit = hasattr(params, self.limit_field)
        self._params = _replace(params, {self.limit_field: limit}) if limit and self._has_limit else params
        self.time_limit = None if self._has_limit else limit
        self.observation_space = self._convert(env.observation_space(self._params))
        self.action_space = self._convert(env.action_space(self._params))
        core: Any = next((each for each in layers if _inherits(each, "step")), None)
        self._core, self._may_have_reset = core, True  # until a step turns out to reach `_step_core`
        if core:
            core.step = self._step_core
            if _inherits(core, "reset"):  # That method is jitted, so it would turn the parameters into tracers.
                core.reset = lambda key, params=None: core.reset_env(key, params or core.default_params)

    def all_params(self) -> Params:
        return {key: value for key, value in floats_in(self._params).items() if key not in self._without_effect}

    def reset(self, key: jax.Array, params: Params | None = None) -> tuple[Any, Nest]:
        observation, state = self._env.reset(key, self._params_with(params))
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Nest, params: Params | None = None) -> tuple[Any, PureStep]:
        observation, state, reward, *endings, info = self._env.step(key, state, action, self._params_with(params))
        if len(endings) == 1:  # One `done`, as before gymnax 1.0. If neither flag explains it, a wrapper terminated.
            if not {"terminated", "truncated"} <= info.keys():
                raise self._hides("returns five values, and has no terminated and truncated in its info")
            is_cut = jnp.logical_and(info["truncated"], jnp.logical_not(info["terminated"]))
            endings = [jnp.logical_and(endings[0], ~is_cut), jnp.logical_and(endings[0], is_cut)]
        terminated, truncated = endings
        if self._may_have_reset:
            if "final_observation" not in info:
                raise self._hides("has no final_observation in its info")
            last, final = jnp.logical_or(terminated, truncated), info["final_observation"]
            observation = jax.tree.map(
                lambda end, new: jnp.where(last, end.reshape(new.shape), new), final, observation
            )
        return state, PureStep(observation, reward, terminated, truncated, info)

    def _step_core(self, key: jax.Array, before: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        """Takes the place of the library's `step`, and returns as many values as that would."""
        core, self._may_have_reset = self._core, False
        params = core.default_params if params is None else params
        observation, state, reward, done, info = core.step_env(key, before, action, params)
        terminated, tells_apart = done, hasattr(core, "is_truncated")
        # Before gymnax 1.0, `step_env` called the time limit an ending, and many environments still do.
        if self._has_limit and not (tells_apart and _is_gymnaxs_own(core)):
            unlimited = _replace(params, {self.limit_field: NO_LIMIT})
            terminated = jnp.logical_and(done, self._ends_without_limit(key, before, action, state, unlimited))
        truncated = jnp.logical_and(done, jnp.logical_not(terminated))
        if tells_apart and self._has_limit and (hasattr(state, "time") or not _inherits(core, "is_truncated")):
            truncated = jnp.logical_or(truncated, core.is_truncated(state, params))
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": observation}
        endings = (terminated, truncated) if tells_apart else (jnp.logical_or(terminated, truncated),)
        return observation, state, reward, *endings, info

    def _ends_without_limit(self, key: jax.Array, before: Any, action: Any, after: Any, unlimited: Any) -> jax.Array:
        """Takes the step again. The compiler shares what the two have in common."""
        return self._core.step_env(key, before, action, unlimited)[3]

    def _convert(self, space: Any) -> gymnasium.Space:
        if isinstance(space, gymnasium.Space):
            return space
        return import_extra("gymnax.environments.spaces", "gymnax", self._name).gymnax_space_to_gym_space(space)

    def _params_with(self, drawn: Params | None) -> Any:
        return self._params if drawn is None else self._with_derived(self._params, with_floats(self._params, drawn))

    def _with_derived(self, before: Any, after: Any) -> Any:
        """Recomputes each derived parameter whose sources have changed, unless it has a new value of its own."""
        for key, (compute, *sources) in self._derived.items():
            is_new = {each: jnp.not_equal(getattr(after, each), getattr(before, each)) for each in (key, *sources)}
            follows = (is_new[sources[0]] | is_new[sources[1]]) & ~is_new[key]
            computed = compute(*(getattr(after, source) for source in sources))
            after = after.replace(**{key: jnp.where(follows, computed, getattr(after, key))})
        return after

    def _hides(self, sign: str) -> TroupeError:
        return TroupeError(
            f"{self._name}: step {sign}, so it hides how an episode ended. Write step_env in the place of step, and "
            "let wrappers pass info on. If it only converts an environment of another library, return that one."
        )


class CraftaxEnvironment(GymnaxEnvironment):
    limit_field = "max_timesteps"
    hidden = "the world beyond the player's view"

    def _convert(self, space: Any) -> gymnasium.Space:
        if hasattr(space, "n"):
            return gymnasium.spaces.Discrete(space.n)
        return gymnasium.spaces.Box(space.low, space.high, space.shape, space.dtype)

    def _ends_without_limit(self, key: jax.Array, before: Any, action: Any, after: Any, unlimited: Any) -> jax.Array:
        """Asks the game directly, which spares tracing its whole step twice."""
        return self._core.is_terminal(after, unlimited)


def _replace(params: Any, changes: Mapping[str, Any]) -> Any:
    """Changes parameters. A float stays a float when it is given a whole number, since some tasks need that type."""
    floats = [key for key, value in changes.items() if type(value) is int and isinstance(getattr(params, key), float)]
    return params.replace(**{**changes, **{key: float(changes[key]) for key in floats}})


def _is_gymnaxs_own(env: Any) -> bool:
    return type(env).__module__.startswith("gymnax.")


def _inherits(env: Any, method: str) -> bool:
    """Returns whether the environment has this method from the library's base class."""
    owner = next((kind for kind in type(env).__mro__ if method in vars(kind)), None)
    return owner is not None and owner.__module__ in _BASE_MODULES
