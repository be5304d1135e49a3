"""The processes that learn together, as one of them sees the others."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Peers:
    """Stands for a process that learns alone. In a subclass, `count` processes each draw a share of every batch."""

    count, index = 1, 0

    def gather(self, value: Any) -> list[Any]:
        """Returns every process's value, which JSON must be able to hold. All processes call this together."""
        return [value]

    def compute(self, call: Callable[[], Result]) -> Result:
        """Makes a device call that waits for the other processes, and raises if one of them has gone."""
        return call()


ALONE = Peers()
