"""Keeps an environment's parameters in its state, so that randomising or changing them compiles nothing."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError, suggestion
from ...runtime.references import resolve
from ...runtime.seeds import KEY_KIND
from ...runtime.users_code import blaming
from ..specs.reading import Reading
from ..specs.spaces import Nest
from .checks import checked_reset, checked_step
from .protocol import PureStep, declared_spaces

Params = dict[str, Any]  # arrays by name


class Heritage(NamedTuple):
    """Holds what each of an environment's episodes takes over from the one before."""

    params: Params  # before any randomising
    key: Any  # the raw key of a draw that lasts for the whole run


class _State(NamedTuple):
    heritage: Heritage  # It is first, so that its parameters are the first of the state's arrays.
    drawn: Params
    own: Any


class Parametrized:
    """Draws parameters at each reset, and passes them to `reset` and `step` as their last argument.

    The state holds all parameters of a user's environment, but of a library's only those that are randomised.
    """

    def __init__(self, env: Any, name: str, reading: Reading) -> None:
        self.name, self._env, self._is_per_episode = name, env, reading.randomize_per == "episode"
        if not (takes_params(env) or hasattr(env, "all_params")):
            raise TroupeError(
                f"randomize needs parameters, and {name} has none. docs/guides/robots.md shows how to add them."
            )
        params = env.params if takes_params(env) else env.all_params()
        if not isinstance(params, Mapping):
            raise TroupeError(f"{name}: params must be a dict of numbers and arrays, not {params!r:.60}.")
        self._all = {key: jnp.asarray(value) for key, value in params.items()}
        self._randomize = _randomizer(reading.randomize, env, name)
        drawn = self._try_randomizer(f"randomize {reading.randomize}")
        self.params = self._all if takes_params(env) else {key: self._all[key] for key in drawn}
        self.observation_space, self.action_space = declared_spaces(env, name)
        self.metadata = getattr(env, "metadata", {})
        if hasattr(env, "render"):
            self.render = lambda state: env.render(state.own)

    def reset(self, key: jax.Array, heritage: Heritage | None = None) -> tuple[_State, Nest]:
        own_key, draw_key = jax.random.split(key)
        heritage = heritage or Heritage(self.params, jax.random.key_data(draw_key))
        draw_key = draw_key if self._is_per_episode else jax.random.wrap_key_data(heritage.key, impl=KEY_KIND)
        drawn = {**heritage.params, **self._randomize(draw_key, self._all | heritage.params)}
        drawn = {key: jnp.asarray(value, self._all[key].dtype) for key, value in drawn.items()}
        own, observation = checked_reset(self._env.reset(own_key, drawn), self.name)
        return _State(heritage, drawn, own), observation

    def step(self, key: jax.Array, state: _State, action: Nest) -> tuple[_State, PureStep]:
        own, step = checked_step(self._env.step(key, state.own, action, state.drawn), self.name)
        return state._replace(own=own), step

    def checked(self, changes: Mapping[str, Any]) -> Params:
        """Returns a callback's changes as arrays of the parameters' own types."""
        arrays = {key: np.asarray(value) for key, value in changes.items()}
        self._check(arrays, self.params, "set_env_params")
        if bad := [key for key, value in arrays.items() if value.dtype.kind not in "biuf" or np.isnan(value).any()]:
            raise TroupeError(f"set_env_params gives '{bad[0]}' {changes[bad[0]]!r:.60}, which is no number.")
        return {key: value.astype(self.params[key].dtype) for key, value in arrays.items()}

    def _try_randomizer(self, source: str) -> Params:
        """Returns the shapes that it draws. Tracing it twice finds numbers from NumPy, which would never vary again."""
        key = jax.random.key(0, impl=KEY_KIND)
        try:
            with blaming(self._randomize, f"{source} must be a function of (key, params) that returns a dict"):
                traces = [jax.jit(lambda *inputs: self._randomize(*inputs)).trace(key, self._all) for _ in range(2)]
        except KeyError as error:
            hint = suggestion(error.args[0], self._all)
            raise TroupeError(f"{source}: {self.name} has no parameter {error}.{hint}") from None
        self._check(traces[0].out_info, self._all, source)
        if traces[0].lower().as_text() != traces[1].lower().as_text():
            raise TroupeError(f"{source} must draw with jax.random from its key. Any other number is drawn only once.")
        return traces[0].out_info

    def _check(self, given: Any, known: Params, source: str) -> None:
        if not isinstance(given, Mapping):
            raise TroupeError(f"{source} must return a dict of the parameters that it changes, not {given!r:.60}.")
        for key, value in given.items():
            if key in self._all and key not in known:
                raise TroupeError(f"{source}: '{key}' is compiled into {self.name}. Have --randomize return it too.")
            if key not in known:
                raise TroupeError(f"{source}: {self.name} has no parameter '{key}'.{suggestion(key, known)}")
            if value.shape != (like := known[key]).shape:
                raise TroupeError(f"{source} gives '{key}' the shape {value.shape}, and it must keep {like.shape}.")
            if jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(like.dtype, jnp.floating):
                raise TroupeError(f"{source} gives '{key}' fractions, but it is {like.dtype}. Write 1.0 for 1.")


def takes_params(env: Any) -> bool:
    return hasattr(env, "params") and len(inspect.signature(env.step).parameters) == 4


def by_name(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Returns a tree's leaves by their paths, such as `link.inertia.mass`."""
    return {_name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def floats_in(tree: Any) -> Params:
    """Returns a library's parameters, which are the real-valued leaves of its own tree of them."""
    return {name: leaf for name, leaf in by_name(tree).items() if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)}


def with_floats(tree: Any, params: Params) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: params.get(_name_of(path), leaf), tree)


def _name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _randomizer(reference: str | None, env: Any, name: str) -> Callable[[jax.Array, Params], Mapping[str, Any]]:
    if reference == "task":
        if (own := getattr(env, "own_randomizer", None)) is None:
            raise TroupeError(f"{name} comes with no randomiser. Give --randomize one of your own, as MODULE:FUNCTION.")
        return own
    return resolve(reference) if reference else lambda key, params: {}
