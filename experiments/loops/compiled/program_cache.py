"""Keeps what is traced and compiled for a run, so that the later runs of a process can use it again."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from ....configs.hyperparameters import as_fields, floats_among
from ....configs.run import RunConfig
from ....configs.settings import values_of

Made = TypeVar("Made")


class ProgramCache:
    """Runs share a program if they differ only in their seed and in the float hyperparameters that are `varied`.

    A program takes those as an argument, where it has every other setting compiled in.
    """

    def __init__(self, varied: Collection[str] = ()) -> None:
        self._varied = set(varied)
        self._made: dict[str, list[tuple[Any, Any]]] = {}
        self.can_vary = True  # false once the agent's Python is known to need the values themselves

    def get(self, kind: str, key: Any, make: Callable[[], Made], keep: int = 1) -> Made:
        """Only the latest `keep` of each kind stay, since a sweep goes through its trials in order."""
        kept = self._made.setdefault(kind, [])
        found = next((each for each in kept if each[0] == key), None) or (key, make())
        kept[:] = [*(each for each in kept if each is not found), found][-keep:]
        return found[1]

    def vary(self, names: Collection[str]) -> None:
        self._varied |= set(names)

    def hyperparameters_of(self, config: Any) -> dict[str, float]:
        """Returns the hyperparameters that a compiled program takes as an argument, by name."""
        return floats_among(self._varied, config) if self.can_vary else {}

    def key_of(self, run: RunConfig, config: Any) -> str:
        """Returns a text that is the same for runs that can share a program."""
        varied = as_fields(config, dict.fromkeys(self.hyperparameters_of(config), float))
        return repr(values_of(dataclasses.replace(run, seed=0), config) | varied)
