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
    name = _PREFIX + (id_of_instance(env) or type(getattr(env, "unwrapped", env)).__name__)
    if name in _lent:
        raise TroupeError(f"another call in this process is using an {name}. Let it finish, or use another process.")
    _lent[name] = env
    try:
        yield name
    finally:
        del _lent[name]


def width_of(instance: Any) -> int:
    """How many environments it steps at once."""
    return getattr(instance, "num_envs", 1) if hasattr(instance, "single_action_space") else 1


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
