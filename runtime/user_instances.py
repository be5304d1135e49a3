"""Lets a run use an environment instance that the user has made, such as the one connection to a robot.

A config holds only text. So the instance is registered under a name while the call lasts, and the config has the name.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .errors import TroupeError

_PREFIX = "instance of "
_in_use: dict[str, Any] = {}


def is_instance(env: Any) -> bool:
    """Whether `env` is an environment itself, and not an id, or a function or class that makes one."""
    can_step = hasattr(env, "step") and not isinstance(env, type)
    return not (env is None or isinstance(env, str) or (callable(env) and not can_step))


def id_of_instance(env: Any) -> str | None:
    return getattr(getattr(env, "spec", None), "id", None)


def is_instance_name(name: str | None) -> bool:
    return name is not None and name.startswith(_PREFIX)


def id_in_name(name: str) -> str:
    """Returns the id or class in an instance's name, and any other name unchanged."""
    return name.removeprefix(_PREFIX)


@contextlib.contextmanager
def using_instance(env: Any, name: str | None = None) -> Iterator[Any]:
    """Registers an instance, and yields its name. An id or a factory is yielded unchanged.

    Under a factory's `name`, the instance serves everyone who would otherwise call that factory again.
    """
    if name is None and not is_instance(env):
        yield env
        return
    name = name or _PREFIX + (id_of_instance(env) or type(getattr(env, "unwrapped", env)).__name__)
    if name in _in_use:
        raise TroupeError(f"another call in this process is using an {name}. Let it finish, or use another process.")
    _in_use[name] = env
    try:
        yield name
    finally:
        del _in_use[name]


def user_instance(name: str | None) -> Any:
    """Returns the instance that is registered under this name, or None."""
    return _in_use.get(name or "")


def require_user_instance(name: str) -> Any:
    if name not in _in_use:
        raise TroupeError(
            f"this run was given an {name}, which Troupe cannot make again. In Python, pass one as env=...; "
            "or to evaluate, name an environment with --env."
        )
    return _in_use[name]


def is_batch(instance: Any) -> bool:
    """Whether an instance has the interface of gymnasium's vector environments, whatever its class."""
    return any(hasattr(each, "single_action_space") for each in (instance, getattr(instance, "unwrapped", None)))


def width_of(instance: Any) -> int:
    """Returns how many environments an instance steps at once."""
    holder = instance if hasattr(instance, "num_envs") else getattr(instance, "unwrapped", None)
    return getattr(holder, "num_envs", 1) if is_batch(instance) else 1
