"""gymnax's environments, MinAtar among them."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...host.wrappers import layers_of
from ...specs.spaces import Nest
from ..parameters import Params, floats_in, with_floats
from ..protocol import PureStep
from .facts import fact_about
from .wrappers import NO_LIMIT, usable_layers, wrapped

_BASE_MODULES = ("gymnax.environments.environment", "craftax.environment_base.environment_bases")
# gymnax stores these parameters beside the two that each is computed from, and does not keep them in step.
_DERIVED = {
    "CartPole": {
        "total_mass": (operator.add, "masscart", "masspole"),
        "polemass_length": (operator.mul, "masspole", "length"),
    }
}
# These parameters reach no observation, reward or ending.
_WITHOUT_EFFECT = {
    "Acrobot": ("link_length_2",),
    "MinAsterix": ("shot_cool_down",),
    "MinSeaquest": ("ramp_interval", "enemy_move_interval"),
    "SimpleBandit": ("optimal_return",),
    "MNISTBandit": ("optimal_return",),
}
_HIDDEN = {
    "BernoulliBandit": "which arm pays more",
    "GaussianBandit": "which arm pays more",
    "MNISTBandit": "the image's label",
    "MemoryChain": "the bits that are to be remembered",
    "MetaMaze": "its goal",
    "PointRobot": "its goal",
}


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
    return env, _replace(params, {key: arguments[key] for key in arguments.keys() - own.keys()})


def _replace(params: Any, changes: Mapping[str, Any]) -> Any:
    """A whole number becomes a float where the parameter is one, since some tasks depend on its type."""
    floats = [key for key, value in changes.items() if type(value) is int and isinstance(getattr(params, key), float)]
    return params.replace(**{**changes, **{key: float(changes[key]) for key in floats}})


class GymnaxEnvironment:
    """`made` is an environment, or one and its parameters.

    gymnax's `step` resets, which costs time and hides an episode's last observation from wrappers. So the wrappers are
    put around a `step` that does not.
    """

    limit_field = "max_steps_in_episode"
    hidden: str | None = None

    def __init__(self, made: Any, limit: int | None, name: str) -> None:
        env, params = made if isinstance(made, tuple) else (made, getattr(made, "default_params", None))
        if hasattr(env, "num_agents"):
            raise TroupeError(f"{name} is for several agents, and Troupe trains one. Write a PureEnvironment for it.")
        self.hidden = self.hidden or fact_about(env, "gymnax", _HIDDEN)
        self._derived = fact_about(env, "gymnax", _DERIVED) or {}
        if self._derived:
            params = self._with_derived(env.default_params, params)
        *_, task = layers_of(env)
        is_gymnaxs_own = type(task).__module__.startswith("gymnax.")  # A subclass may read what gymnax does not.
        self._without_effect = _WITHOUT_EFFECT.get(type(task).__name__, ()) if is_gymnaxs_own else ()
        for key in self._without_effect:
            if getattr(params, key) != (default := getattr(task.default_params, key)):
                raise TroupeError(f"{name} never uses {key}, so changing it would do nothing. Leave it at {default}.")
        # The limit goes among the parameters, since some observations tell the time left.
        self._has_limit = hasattr(params, self.limit_field)
        self._params = self._with_limit(params, limit) if limit and self._has_limit else params
        self.time_limit, self._name = None if self._has_limit else limit, name
        self.observation_space = self.convert(env.observation_space(self._params))
        self.action_space = self.convert(env.action_space(self._params))
        layers = usable_layers(env, name)
        self._env, self._inner = layers[0], None
        if (depth := next((i for i, each in enumerate(layers) if _inherits(each, "step")), None)) is not None:
            self.core = layers[depth]
            self._inner = _WithoutResets(self.core, self._step_core)
            self._env = wrapped(layers[:depth], self._inner)[0]

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        observation, state = self._env.reset(key, self._params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        try:
            observation, state, reward, *endings, info = self._env.step(key, state, action, self._params)
        except ValueError as error:
            if "too many values to unpack (expected 5" not in str(error):
                raise
            raise TroupeError(
                f"{self._name} has a wrapper that expects five values from step, as before gymnax 1.0. Put "
                "gymnax.wrappers.compat.LegacyStepAPIWrapper inside it."
            ) from None
        if len(endings) == 1:
            endings = self._split(endings[0], info)
        if not (self._inner and self._inner.has_stepped):  # a `step` of the environment's own, which has reset
            if "final_observation" not in info:
                raise self._hides("has no final_observation in its info")
            last = jnp.logical_or(*endings)
            observation = jax.tree.map(
                lambda final, other: jnp.where(last, final.reshape(other.shape), other),
                info["final_observation"],
                observation,
            )
        terminated, truncated = endings
        return state, PureStep(observation, reward, terminated, truncated, info)

    def all_params(self) -> Params:
        return {key: value for key, value in floats_in(self._params).items() if key not in self._without_effect}

    def with_params(self, params: Params) -> "GymnaxEnvironment":
        twin = copy.copy(self)
        twin._params = self._with_derived(self._params, with_floats(self._params, params))
        return twin

    def convert(self, space: Any) -> gymnasium.Space:
        if isinstance(space, gymnasium.Space):
            return space
        return import_extra("gymnax.environments.spaces", "gymnax", self._name).gymnax_space_to_gym_space(space)

    def _step_core(self, key: jax.Array, before: Any, action: Any, params: Any) -> tuple[Any, PureStep]:
        """Before gymnax 1.0, `step_env` called the time limit an ending, and many environments still do."""
        observation, state, reward, done, info = self.core.step_env(key, before, action, params)
        terminated, tells_apart = done, hasattr(self.core, "is_truncated")
        if self._has_limit and not (tells_apart and type(self.core).__module__.startswith("gymnax.")):
            unlimited = self._with_limit(params, -1)
            terminated = jnp.logical_and(done, self.ends_without_limit(key, before, action, state, unlimited))
        truncated = jnp.logical_and(done, jnp.logical_not(terminated))
        if tells_apart and self._has_limit and (hasattr(state, "time") or not _inherits(self.core, "is_truncated")):
            truncated = jnp.logical_or(truncated, self.core.is_truncated(state, params))
        return state, PureStep(observation, reward, terminated, truncated, info)

    def ends_without_limit(self, key: jax.Array, before: Any, action: Any, after: Any, unlimited: Any) -> jax.Array:
        """The step is taken again. The compiler shares what the two have in common."""
        return self.core.step_env(key, before, action, unlimited)[3]

    def _with_derived(self, before: Any, after: Any) -> Any:
        """A derived parameter follows a change in its sources, unless it has been given a new value of its own."""
        for key, (compute, *sources) in self._derived.items():
            is_new = {each: jnp.not_equal(getattr(after, each), getattr(before, each)) for each in (key, *sources)}
            follows = (is_new[sources[0]] | is_new[sources[1]]) & ~is_new[key]
            computed = compute(*(getattr(after, source) for source in sources))
            after = after.replace(**{key: jnp.where(follows, computed, getattr(after, key))})
        return after

    def _with_limit(self, params: Any, limit: int) -> Any:
        return _replace(params, {self.limit_field: NO_LIMIT if limit < 0 else limit})

    def _split(self, done: jax.Array, info: Mapping[str, Any]) -> list[jax.Array]:
        """A `done` that neither flag explains is a wrapper's own termination."""
        if not {"terminated", "truncated"} <= info.keys():
            raise self._hides("returns five values, and has no terminated and truncated in its info")
        truncated = jnp.logical_and(info["truncated"], jnp.logical_not(info["terminated"]))
        return [jnp.logical_and(done, ~truncated), jnp.logical_and(done, truncated)]

    def _hides(self, sign: str) -> TroupeError:
        return TroupeError(
            f"{self._name}: step {sign}, so it hides how an episode ended. Write step_env in the place of step, and "
            "let wrappers pass info on. If it only converts an environment of another library, return that one."
        )


class _WithoutResets:
    """Stands for the environment inside its wrappers, and gives them as many values as its own `step` would."""

    def __init__(self, core: Any, step: Callable[..., tuple[Any, PureStep]]) -> None:
        self._core, self._step = core, step
        self.has_stepped = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def reset(self, key: jax.Array, params: Any = None) -> tuple[Any, Any]:
        reset = self._core.reset_env if _inherits(self._core, "reset") else self._core.reset
        return reset(key, self.default_params if params is None else params)

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        self.has_stepped = True
        state, step = self._step(key, state, action, self.default_params if params is None else params)
        observation, reward, terminated, truncated, info = step
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": observation}
        if hasattr(self._core, "is_truncated"):
            return observation, state, reward, terminated, truncated, info
        return observation, state, reward, jnp.logical_or(terminated, truncated), info


def _inherits(env: Any, method: str) -> bool:
    """Whether it has this method from the library's base class."""
    owner = next((kind for kind in type(env).__mro__ if method in vars(kind)), None)
    return owner is not None and owner.__module__ in _BASE_MODULES
