"""The compiled runs of one process. Those that are alike share what is made for them, and a population if they meet."""

import dataclasses
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeVar

from ....configs.numbers import as_fields, floats_among
from ....configs.run import RunConfig
from ....configs.settings import values_of
from ....runtime.errors import SweepError

if TYPE_CHECKING:  # these load JAX
    from .run_batch import Member, Population

Made = TypeVar("Made")


class PopulationTooLargeError(SweepError):
    """Its runs do not fit the device together."""


class Cohort:
    """Runs are alike if they differ only in their seed, and in those of the `varied` fields that hold floats.

    Up to `size` are open at once.
    """

    def __init__(self, varied: Collection[str] = (), size: int = 1) -> None:
        self._varied, self.size = set(varied), size
        self._can_vary = True
        self._made: dict[str, list[tuple[Any, Any]]] = {}
        self.waiting: list[Member] = []  # for their first round

    def once(self, name: str, key: Any, make: Callable[[], Made], keep: int = 1) -> Made:
        """It keeps the latest of each name, since a sweep goes through its trials in order."""
        kept = self._made.setdefault(name, [])
        found = next((each for each in kept if each[0] == key), None) or (key, make())
        kept[:] = [*(each for each in kept if each is not found), found][-keep:]
        return found[1]

    def vary(self, names: Collection[str]) -> None:
        self._varied |= set(names)

    def numbers_of(self, config: Any) -> dict[str, float]:
        return floats_among(self._varied, config) if self._can_vary else {}

    def key_of(self, run: RunConfig, config: Any) -> str:
        """Equal for runs that are alike."""
        varied = as_fields(config, dict.fromkeys(self.numbers_of(config), float))
        return repr(values_of(dataclasses.replace(run, seed=0), config) | varied)

    def populate(self, first: "Member") -> "Population":
        """With every waiting member that the same program can run."""
        import numpy as np

        from .program import Program
        from .run_batch import Population

        def program_key(member: "Member") -> tuple[Any, ...]:
            plan, stores = member.plan, [each.store.shape for each in member.table.tables.values()]
            return self.key_of(plan.run, plan.config), plan.spec.to_json(), member.scheduler.shape, stores

        key = program_key(first)
        members = [each for each in self.waiting if program_key(each) == key]
        numbers = [{n: np.float32(x) for n, x in self.numbers_of(each.plan.config).items()} for each in members]
        parts = (first.plan, first.env, first.scheduler.shape, first.table, numbers[0], len(members))
        try:
            program = self.once("program", (key, len(members)), lambda: Program(*parts).start_compiling())
        except Exception:
            if not numbers[0]:
                raise
            self._can_vary = False  # the agent's Python needs their values; any other error comes again
            return self.populate(first)
        population = Population(members, program, numbers)
        self.waiting = [each for each in self.waiting if each not in members]
        return population
