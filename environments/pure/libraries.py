"""Tells which library's interface an environment in JAX has. Importing this loads neither JAX nor those libraries."""

import inspect
from typing import Any

from ...runtime.errors import TroupeError
from ..host.wrappers import layers_of

_BY_ID = ("gymnax", "pgx", "jumanji", "jaxmarl", "brax", "playground")
_BY_BASE_CLASS = {
    "gymnax.Environment": "gymnax",
    "gymnax.GymnaxWrapper": "gymnax",
    "pgx.Env": "pgx",
    "jumanji.Environment": "jumanji",
    "jaxmarl.MultiAgentEnv": "jaxmarl",
    "brax.Env": "brax",
    "mujoco_playground.MjxEnv": "playground",
    "craftax.EnvironmentAutoReset": "craftax",
    "craftax.EnvironmentNoAutoReset": "craftax",
    "navix.Environment": "navix",
    "xminigrid.Environment": "xminigrid",
}
_WITH_PARAMETERS = ("gymnax", "craftax", "xminigrid")


class NotOnHostError(TroupeError):
    """An environment that was to be stepped one call at a time has turned out to be written in JAX."""


def not_on_host(name: str) -> NotOnHostError:
    return NotOnHostError(f"{name} is written in JAX, and steps as one batch. Leave out --env-workers.")


def is_pure_id(name: str) -> bool:
    suite, slash, _ = name.partition("/")
    return bool(slash) and suite in _BY_ID


def is_library_function(factory: Any) -> bool:
    """Returns whether a factory is a library's own, such as `brax.envs.create`."""
    return (getattr(factory, "__module__", None) or "").partition(".")[0] in _BY_BASE_CLASS.values()


def library_of(env: Any) -> str | None:
    """Returns the library's name, "troupe" for Troupe's own interface, or None if it is no environment in JAX."""
    if isinstance(env, tuple) and len(env) == 2:  # as `gymnax.make` returns it, with its parameters
        return library if (library := library_of(env[0])) in _WITH_PARAMETERS else None
    required = _required_by_step(env)
    library = _by_base_class(env)
    # Wrappers for gymnax and Craftax often have a base class of their own. Their spaces are methods.
    if library is None and required in (3, 4) and callable(getattr(env, "observation_space", None)):
        if "jaxmarl" in map(_by_base_class, layers_of(env)):
            raise TroupeError(f"{type(env).__name__} wraps JaxMARL's step, which resets by itself. Leave it out.")
        return "craftax" if "craftax" in map(_by_base_class, layers_of(env)) else "gymnax"
    return library or ("troupe" if required == 3 or (required == 4 and hasattr(env, "params")) else None)


def _by_base_class(env: Any) -> str | None:
    bases = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(env).__mro__)
    return next(filter(None, map(_BY_BASE_CLASS.get, bases)), None)


def _required_by_step(env: Any) -> int:
    """Counts the arguments that `step` needs. In JAX they are a key, a state and an action."""
    if isinstance(env, type) or not callable(step := getattr(env, "step", None)):
        return 0
    try:
        parameters = inspect.signature(step).parameters.values()
    except ValueError:  # written in C
        return 0
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
