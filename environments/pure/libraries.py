"""Which interface an environment in JAX was written for. Importing this does not load JAX or those libraries."""

import inspect
from typing import Any, Literal

from ...runtime.errors import TroupeError

Library = Literal["gymnax", "pgx", "jumanji", "brax", "troupe"]
_BY_ID = ("gymnax", "pgx", "jumanji", "brax")


class NotOnHostError(TroupeError):
    """An environment that was to be stepped one call at a time has turned out to be written in JAX."""


def not_on_host(name: str) -> NotOnHostError:
    return NotOnHostError(f"{name} is written in JAX, and steps as one batch. Leave out --env-workers.")


def is_pure_id(name: str) -> bool:
    suite, slash, _ = name.partition("/")
    return bool(slash) and suite in _BY_ID


def library_of(env: Any) -> Library | None:
    """None for anything that is not an environment in JAX."""
    if isinstance(env, tuple) and len(env) == 2:  # as `gymnax.make` returns it, with its parameters
        return "gymnax" if library_of(env[0]) == "gymnax" else None
    bases = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(env).__mro__}
    if bases & {"gymnax.Environment", "gymnax.GymnaxWrapper"}:
        return "gymnax"
    if "pgx.Env" in bases:
        return "pgx"
    if "jumanji.Environment" in bases:
        return "jumanji"
    if "brax.Env" in bases:
        return "brax"
    return "troupe" if _follows_protocol(env) else None


def _follows_protocol(env: Any) -> bool:
    """Whether its `step` wants a key, a state and an action. A host environment's wants the action alone."""
    if isinstance(env, type) or not callable(step := getattr(env, "step", None)):
        return False
    try:
        parameters = inspect.signature(step).parameters.values()
    except ValueError:  # written in C
        return False
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) == 3
