"""The processes that learn together, as one of them sees the others."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Peers:
    """A process that learns alone. Where there are several, each draws its own share of every batch."""

    count, index = 1, 0

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, which JSON must be able to hold. All call this together."""
        return [value]

    def compute(self, call: Callable[[], Result]) -> Result:
        """Make a device call that waits for the other processes, and raise if one of them has gone."""
        return call()


ALONE = Peers()
