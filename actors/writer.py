"""An actor's side of replay on the host: adders cut its steps into items, which go to the table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..environments.host.batched import BatchedEnvironment
from ..environments.specs.spaces import Nest
from ..replay.adders import Adder
from ..replay.hindsight import HindsightAdder
from ..replay.items import Item, Trajectory
from ..replay.table_specs import MAIN
from ..replay.tables import Table
from ..runtime.errors import TroupeError


class Rollout(NamedTuple):
    """The T steps that one actor took in its B environments."""

    steps: Trajectory  # [T, B], without observations
    observations: list[Nest]  # T + 1, as the policy got them, which may be on an accelerator
    next_observations: list[Nest]  # T, on the host. They differ from the following ones only where an episode ends.
    cut_before: np.ndarray  # [B]: the episodes that turned out to end with the previous rollout

    @classmethod
    def of(cls, steps: Sequence[Trajectory], last_observation: Nest, cut_before: np.ndarray) -> "Rollout":
        fields: Any = Trajectory(*zip(*steps, strict=True))
        stacked = Trajectory(*map(stack, fields._replace(observation=[()], next_observation=[()])))
        return cls(stacked, [*fields.observation, last_observation], list(fields.next_observation), cut_before)


def stack(batches: Sequence[Any], xp: Any = np) -> Any:
    """Joins T batches into arrays [T, B]."""
    return jax.tree.map(lambda *rows: xp.array(rows), *batches)


def side_by_side(actors: Sequence[Any], xp: Any = np) -> Any:
    """Joins several actors' arrays [T, B], as if one actor had all the environments."""
    return actors[0] if len(actors) == 1 else jax.tree.map(lambda *parts: xp.concatenate(parts, axis=1), *actors)


class StepWriter:
    """Holds steps and items until `flush`, the only method that touches the table. Without a table it only counts."""

    is_on_device = False

    def __init__(self, table: Table | None, adders: Mapping[str, Adder], blank_step: Trajectory) -> None:
        self.table, self._adders, self.blank_step = table, adders, blank_step
        self._steps: list[Trajectory] = []
        self._items: list[tuple[str, Item]] = []  # each with the name of its table
        self._unreported = 0  # environment steps that the table has not counted yet

    @property
    def run_steps(self) -> int:
        """The environment steps of all actors, as far as the table knows."""
        return self._unreported + (self.table.env_steps if self.table else 0)

    def steps_until(self, items: int) -> int:
        return self._adders[MAIN].steps_until(items) - len(self._steps) if self._adders else 0

    def append(self, step: Trajectory) -> None:
        self._steps.append(step)
        self._unreported += len(step.reward)

    def extend(self, steps: Trajectory) -> None:
        """Takes steps [T, B] at once."""
        self.make_items()
        self._cut(steps)
        self._unreported += steps.reward.size

    def take(self, rollouts: Sequence[Rollout], environment: BatchedEnvironment) -> None:
        """Takes a rollout from each actor. Hindsight's own instance gets the calls that `environment` has had."""
        for adder in self._adders.values():
            if isinstance(adder, HindsightAdder):
                adder.follow(environment.calls, environment.closing)
        if (cut := np.concatenate([each.cut_before for each in rollouts])).any():
            self.end_episodes(cut)
        whole = [
            steps._replace(observation=stack(observations[:-1]), next_observation=stack(next_observations))
            for steps, observations, next_observations, _ in rollouts
        ]
        self.extend(side_by_side(whole))

    def make_items(self) -> None:
        if self._steps and self._adders:
            self._cut(stack(self._steps))
        self._steps = []

    def flush(self) -> None:
        self.make_items()
        while self.table and self._items:
            name, items = self._items.pop(0)
            steps = self._unreported if name == MAIN else 0
            self._unreported -= steps
            self.table[name].insert_trusted(items, steps)

    def settle(self) -> None:
        """Does nothing, since only a `DeviceWriter` writes in the background."""

    def end_episodes(self, rows: np.ndarray) -> None:
        """Treats the latest step as a time limit where `rows` is true."""
        self.make_items()
        for adder in self._adders.values():
            adder.end_episodes(rows)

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
