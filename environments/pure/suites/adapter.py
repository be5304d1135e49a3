"""What the adapters share. Each makes a library's task from its id, and presents it as Troupe's own interface."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from ....runtime.errors import TroupeError, suggestion
from ...host.wrappers import layers_of
from ...specs.spaces import Nest, Space

Fact = TypeVar("Fact")
NO_LIMIT = 2**31 - 1  # a time limit that is never reached


class Adapter:
    """Presents a library's environment as a `PureEnvironment` or a `PureGame`.

    It is made from the environment, the time limit that the user has set (or None), and a name for errors.
    """

    time_limit: int | None = None  # Troupe ends episodes after so many steps, where the library does not
    action_repeat = 1
    hidden: str | None = None  # what the state holds that the player cannot see


def task_of(name: str, tasks: Iterable[str]) -> str:
    """Returns the task in an id such as `brax/hopper`, which must be one of its library's `tasks`."""
    library, _, task = name.partition("/")
    if name not in (known := [f"{library}/{each}" for each in tasks]):
        raise TroupeError(f"{library} has no task '{task}'.{suggestion(name, known)}")
    return task


@contextlib.contextmanager
def making(name: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Hides what a library prints while it makes a task, and reports its complaints about the user's arguments."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except (AssertionError, TypeError, ValueError) as error:
        if not arguments:
            raise
        raise TroupeError(f"env_args do not fit {name}: {error}") from None


def fact_about(env: Any, library: str, table: Mapping[str, Fact]) -> Fact | None:
    """Returns the table's entry for the library's class that `env` is, derives from or wraps."""
    kinds = (kind for layer in layers_of(env) for kind in type(layer).__mro__)
    names = (kind.__name__ for kind in kinds if kind.__module__.startswith(f"{library}."))
    return next((table[name] for name in names if name in table), None)


def spaces_of(observation: Any, keeps_bytes: bool = False) -> Nest:
    """Returns unbounded spaces with the observation's shapes, for libraries whose own are missing or wrong."""

    def space(part: jax.ShapeDtypeStruct) -> Space:
        is_bytes = keeps_bytes and part.dtype == np.uint8
        return Space.of("Box", part.shape, np.uint8, 0, 255) if is_bytes else Space.of("Box", part.shape, np.float32)

    return jax.tree.map(space, observation)


def discrete(count: int) -> Space:
    return Space.of("Discrete", (), np.int32, 0, count - 1)
