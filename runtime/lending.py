"""An environment object that the user lends to a run, such as the one connection to a robot."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .errors import TroupeError

_PREFIX = "instance of "
_lent: dict[str, Any] = {}


def is_instance(env: Any) -> bool:
    """As opposed to an id, or a function or class that makes one."""
    can_step = hasattr(env, "step") and not isinstance(env, type)
    return not (env is None or isinstance(env, str) or (callable(env) and not can_step))


def id_of_instance(env: Any) -> str | None:
    return getattr(getattr(env, "spec", None), "id", None)


def is_lent(name: str | None) -> bool:
    return name is not None and name.startswith(_PREFIX)


def lender_id(name: str) -> str:
    """The id or class that a lent environment's name was made from; any other name as it is."""
    return name.removeprefix(_PREFIX)


@contextlib.contextmanager
def lending(env: Any) -> Iterator[Any]:
    """Yield the name under which an instance can be borrowed meanwhile. Anything else is yielded as it is."""
    if not is_instance(env):
        yield env
        return
    with lending_as(_PREFIX + (id_of_instance(env) or type(getattr(env, "unwrapped", env)).__name__), env) as name:
        yield name


@contextlib.contextmanager
def lending_as(name: str, env: Any) -> Iterator[str]:
    """Under a factory's name, it serves all who would otherwise call that again."""
    if name in _lent:
        raise TroupeError(f"another call in this process is using an {name}. Let it finish, or use another process.")
    _lent[name] = env
    try:
        yield name
    finally:
        del _lent[name]


def is_batch(instance: Any) -> bool:
    """Whether it has the interface of gymnasium's vector environments, whatever its class."""
    return any(hasattr(each, "single_action_space") for each in (instance, getattr(instance, "unwrapped", None)))


def width_of(instance: Any) -> int:
    """How many environments it steps at once."""
    holder = instance if hasattr(instance, "num_envs") else getattr(instance, "unwrapped", None)
    return getattr(holder, "num_envs", 1) if is_batch(instance) else 1


def lent_instance(name: str | None) -> Any:
    """None unless it is being lent."""
    return _lent.get(name or "")


def borrow(name: str) -> Any:
    if name not in _lent:
        raise TroupeError(
            f"this run was given an {name}, which Troupe cannot make again. In Python, pass one as env=...; "
            "or to evaluate, name an environment with --env."
        )
    return _lent[name]
