"""An environment's parameters as part of its state, so that randomising or changing them compiles nothing."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError, suggestion
from ...runtime.references import resolve
from ...runtime.seeds import KEY_KIND
from ...runtime.users_code import blaming
from ..specs.reading import Reading
from ..specs.spaces import Nest
from .protocol import PureEnvironment, PureStep

Params = dict[str, Any]  # arrays by name
Randomizer = Callable[[jax.Array, Params], Mapping[str, Any]]
THE_TASKS_OWN = "task"


class Adjustable(Protocol):
    """A library's adapter."""

    def all_params(self) -> Params: ...

    def with_params(self, params: Params) -> PureEnvironment:
        """A copy, with these in the place of its own. They may be traced."""


class Heritage(NamedTuple):
    """What each of an environment's episodes takes over from the one before."""

    params: Params  # before any randomising
    key: Any  # raw data; of its draw, if that is the same in every episode


class _State(NamedTuple):
    heritage: Heritage  # first, so that its parameters are the first of the state's arrays
    drawn: Params
    own: Any


class Parametrized:
    """It holds all of a user's environment's parameters, but of a library's only those that are randomised."""

    def __init__(self, env: Any, name: str, reading: Reading) -> None:
        self.name, self._is_per_episode = name, reading.randomize_per == "episode"
        self._env: Adjustable = _UsersOwn(env, name) if takes_params(env) else env
        if not hasattr(self._env, "with_params"):
            raise TroupeError(f"randomize needs parameters, and {name} has none. docs/robots.md shows how to add them.")
        self._all, self._randomize = self._env.all_params(), _randomizer(reading.randomize, env, name)
        drawn = self._tried(f"randomize {reading.randomize}")
        self.params = self._all if takes_params(env) else {key: self._all[key] for key in drawn}
        for attribute in ("spec", "observation_space", "action_space", "metadata"):
            if hasattr(env, attribute):
                setattr(self, attribute, getattr(env, attribute))
        if hasattr(env, "render"):
            self.render = lambda state: env.render(state.own)

    def reset(self, key: jax.Array, heritage: Heritage | None = None) -> tuple[_State, Nest]:
        own_key, draw_key = jax.random.split(key)
        heritage = heritage or Heritage(self.params, jax.random.key_data(draw_key))
        draw_key = draw_key if self._is_per_episode else jax.random.wrap_key_data(heritage.key, impl=KEY_KIND)
        drawn = {**heritage.params, **self._randomize(draw_key, self._all | heritage.params)}
        drawn = {key: jnp.asarray(value, self._all[key].dtype) for key, value in drawn.items()}
        own, observation = self._env.with_params(drawn).reset(own_key)
        return _State(heritage, drawn, own), observation

    def step(self, key: jax.Array, state: _State, action: Nest) -> tuple[_State, PureStep]:
        result = self._env.with_params(state.drawn).step(key, state.own, action)
        if not (isinstance(result, tuple) and len(result) == 2):
            return result  # for `TracedEnvironment` to refuse
        return state._replace(own=result[0]), result[1]

    def checked(self, changes: Mapping[str, Any]) -> Params:
        """A callback's."""
        arrays = {key: np.asarray(value) for key, value in changes.items()}
        self._check(arrays, self.params, "set_env_params")
        if bad := [key for key, value in arrays.items() if value.dtype.kind not in "biuf" or np.isnan(value).any()]:
            raise TroupeError(f"set_env_params gives '{bad[0]}' {changes[bad[0]]!r:.60}, which is no number.")
        return {key: value.astype(self.params[key].dtype) for key, value in arrays.items()}

    def _tried(self, source: str) -> Params:
        """It is traced twice. Numbers from NumPy or `random` would differ, and then stay as they are for the run."""
        key = jax.random.key(0, impl=KEY_KIND)
        try:
            with blaming(self._randomize, f"{source} must be a function of (key, params) that returns a dict"):
                traces = [jax.jit(lambda *inputs: self._randomize(*inputs)).trace(key, self._all) for _ in range(2)]
        except KeyError as error:
            raise TroupeError(
                f"{source}: {self.name} has no parameter {error}.{suggestion(error.args[0], self._all)}"
            ) from None
        self._check(traces[0].out_info, self._all, source)
        if traces[0].lower().as_text() != traces[1].lower().as_text():
            raise TroupeError(f"{source} must draw with jax.random from its key. Any other number is drawn only once.")
        return traces[0].out_info

    def _check(self, given: Any, known: Params, source: str) -> None:
        if not isinstance(given, Mapping):
            raise TroupeError(f"{source} must return a dict of the parameters that it changes, not {given!r:.60}.")
        for key, value in given.items():
            if key not in known:
                if key in self._all:
                    raise TroupeError(
                        f"{source}: '{key}' is compiled into {self.name}. Have --randomize return it too."
                    )
                raise TroupeError(f"{source}: {self.name} has no parameter '{key}'.{suggestion(key, known)}")
            if value.shape != known[key].shape:
                raise TroupeError(
                    f"{source} gives '{key}' the shape {value.shape}, and it must keep {known[key].shape}."
                )
            if jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(known[key].dtype, jnp.floating):
                raise TroupeError(f"{source} gives '{key}' fractions, but it is {known[key].dtype}. Write 1.0 for 1.")


class _UsersOwn:
    def __init__(self, env: Any, name: str, params: Params | None = None) -> None:
        if not isinstance(env.params, Mapping):
            raise TroupeError(f"{name}: params must be a dict of numbers and arrays, not {env.params!r:.60}.")
        self._env, self._name, self._params = env, name, params

    def all_params(self) -> Params:
        return {key: jnp.asarray(value) for key, value in self._env.params.items()}

    def with_params(self, params: Params) -> Any:
        return _UsersOwn(self._env, self._name, params)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        return self._env.reset(key, self._params)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        return self._env.step(key, state, action, self._params)


def takes_params(env: Any) -> bool:
    return hasattr(env, "params") and len(inspect.signature(env.step).parameters) == 4


def by_name(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Its leaves by their paths, such as `link.inertia.mass`."""
    return {_name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def floats_in(tree: Any) -> Params:
    """A library's parameters."""
    leaves = by_name(tree)
    return {
        name: jnp.asarray(leaf) for name, leaf in leaves.items() if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }


def with_floats(tree: Any, params: Params) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: params.get(_name_of(path), leaf), tree)


def _name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _randomizer(reference: str | None, env: Any, name: str) -> Randomizer:
    if reference == THE_TASKS_OWN:
        if (own := getattr(env, "own_randomizer", None)) is None:
            raise TroupeError(f"{name} comes with no randomiser. Give --randomize one of your own, as MODULE:FUNCTION.")
        return own
    return resolve(reference) if reference else lambda key, params: {}
