"""An actor's side of replay: it gathers steps, has adders cut them into items, and inserts those."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..environments.host.calls import Call
from ..replay.adders import Adder
from ..replay.hindsight import HindsightAdder
from ..replay.items import Item, Trajectory
from ..replay.table_specs import MAIN
from ..replay.tables import Table
from ..runtime.errors import TroupeError


class StepWriter:
    """`adders` is by table. Without a table it only counts steps."""

    def __init__(self, table: Table | None, adders: Mapping[str, Adder], blank_step: Trajectory) -> None:
        self.table, self._adders, self.blank_step = table, adders, blank_step
        self._steps: list[Trajectory] = []
        self._items: list[tuple[str, Item]] = []
        self._unreported = 0

    @property
    def run_steps(self) -> int:
        """The environment steps of all actors, as far as the table knows."""
        return self._unreported + (self.table.env_steps if self.table else 0)

    def steps_until(self, items: int) -> int:
        return self._adders[MAIN].steps_until(items) - len(self._steps) if self._adders else 0

    def append(self, step: Trajectory) -> None:
        self._steps.append(step)
        self._unreported += len(step.reward)

    def make_items(self) -> None:
        if self._steps and self._adders:
            self._cut(jax.tree.map(lambda *rows: np.array(rows), *self._steps))
        self._steps = []

    def extend(self, steps: Trajectory) -> None:
        """Take steps [T, B] at once."""
        self.make_items()
        self._cut(steps)
        self._unreported += steps.reward.size

    def flush(self) -> None:
        self.make_items()
        while self.table and self._items:
            name, items = self._items.pop(0)
            steps = self._unreported if name == MAIN else 0
            self._unreported -= steps
            self.table[name].insert_trusted(items, steps)

    def end_episodes(self, rows: np.ndarray) -> None:
        self.make_items()
        for adder in self._adders.values():
            adder.end_episodes(rows)

    def follow(self, calls: Sequence[Call], closing: contextlib.ExitStack) -> None:
        """Hindsight judges goals on an instance of its own, which needs the calls that the environments have had."""
        for adder in self._adders.values():
            if isinstance(adder, HindsightAdder):
                adder.follow(calls, closing)

    def state(self) -> dict[str, Any]:
        self.make_items()
        return {
            "adders": {name: adder.state() for name, adder in self._adders.items()},
            "items": [(name, jax.tree.leaves(items)) for name, items in self._items],
            "unreported": self._unreported,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["adders"].keys() != self._adders.keys():
            raise TroupeError(
                f"the saved actor wrote to {list(state['adders'])}, and this one to {list(self._adders)}."
            )
        for name, adder in self._adders.items():
            adder.restore(state["adders"][name], self.blank_step)
        structure = jax.tree.structure(self.table.packer.blank if self.table else ())
        self._items = [(name, jax.tree.unflatten(structure, leaves)) for name, leaves in state["items"]]
        self._steps, self._unreported = [], state["unreported"]

    def _cut(self, steps: Trajectory) -> None:
        made = ((name, adder.add(steps)) for name, adder in self._adders.items())
        self._items += [(name, items) for name, items in made if items is not None]
