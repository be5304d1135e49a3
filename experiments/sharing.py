"""What compiled runs in one process make only once, if they differ in nothing but their seed."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..configs.run import RunConfig

Made = TypeVar("Made")


class Shared:
    """By name. A thread that asks for what another is making waits for it."""

    def __init__(self) -> None:
        self._made: dict[str, Any] = {}
        self._lock = threading.RLock()

    def once(self, name: str, make: Callable[[], Made]) -> Made:
        with self._lock:
            if name not in self._made:
                self._made[name] = make()
            return self._made[name]


class Sharing:
    """It keeps what the latest settings made, since a sweep goes through its trials in order."""

    def __init__(self) -> None:
        self._latest: tuple[str, Shared] = ("", Shared())
        self._lock = threading.Lock()

    def among(self, run: RunConfig, *others: Any) -> Shared:
        """For runs with this config but for its seed, and with these other settings."""
        settings = repr((dataclasses.replace(run, seed=0), others))
        with self._lock:
            if settings != self._latest[0]:
                self._latest = settings, Shared()
            return self._latest[1]
