"""Looks a task up in an adapter's table of the facts that its library's interface does not tell."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ...host.wrappers import layers_of

Fact = TypeVar("Fact")


def fact_about(env: Any, library: str, table: Mapping[str, Fact]) -> Fact | None:
    """The entry for the library's class that `env` is, derives from or wraps. `table` has the classes' names."""
    kinds = (kind for layer in layers_of(env) for kind in type(layer).__mro__)
    names = (kind.__name__ for kind in kinds if kind.__module__.startswith(f"{library}."))
    return next((table[name] for name in names if name in table), None)
