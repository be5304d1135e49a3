"""An agent declares its tables with these: their items, their sampling and their adders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import numpy as np

from ..configs.agent import OfflineConfig, OffPolicyConfig
from ..runtime.errors import TroupeError
from .adders import Adder, WindowAdder
from .items import Sequences, Transitions
from .pacing import Pace

MAIN = "items"  # the name of an agent's main table
SMALLEST_PRIORITY = 1e-6  # an item of priority 0 would never be sampled again
Array = TypeVar("Array", np.ndarray, jax.Array)
MakeAdder = Callable[[Transitions | Sequences], Adder]


@dataclass(frozen=True)
class Uniform:
    """Keeps the newest `capacity` items, and samples them with replacement."""

    capacity: int
    min_size: int
    samples_per_insert: float

    @property
    def pace(self) -> Pace:
        return Pace(self.min_size, self.samples_per_insert)


@dataclass(frozen=True)
class Prioritized(Uniform):
    """Samples in proportion to priority ** priority_exponent (Schaul et al., 2016)."""

    priority_exponent: float = 0.6
    importance_exponent: float = 0.4
    anneal_importance: bool = True

    def weights(self, probabilities: Array, progress: Array | float, least: Array | None = None) -> Array:
        """Returns importance weights. If they are annealed, their exponent rises to 1 with `progress`.

        The probability `least` gets the weight 1. By default it is the smallest along the last axis.
        """
        exponent = self.importance_exponent + (1 - self.importance_exponent) * progress * self.anneal_importance
        least = probabilities.min(axis=-1, keepdims=True) if least is None else least
        return ((least / probabilities) ** exponent).astype(np.float32)


@dataclass(frozen=True)
class Queue:
    """Gives each item once, in order. If `on_policy`, only the parameters that made an item may learn from it."""

    on_policy: bool = False

    @property
    def pace(self) -> Pace:
        return Pace(min_size=0, samples_per_insert=1, consumes=True)


@dataclass(frozen=True)
class TableSpec:
    """An agent's main table, which sets the pace of learning. Each actor fills it through `adder(items)`."""

    items: Transitions | Sequences
    sampling: Uniform | Queue
    adder: MakeAdder = WindowAdder
    holds_dataset: bool = False  # If so, no insert may push an item out.

    @classmethod
    def off_policy(cls, config: OffPolicyConfig, items: Sequences | None = None) -> "TableSpec":
        """Returns the table that the config describes, of n-step transitions unless `items` is given."""
        sizes = (config.replay_size, config.min_replay_size, config.samples_per_insert)
        exponents = (config.priority_exponent, config.importance_exponent, config.anneal_importance)
        return cls(
            items or Transitions(config.n_step, config.discount, config.reward_clip),
            Prioritized(*sizes, *exponents) if config.prioritized else Uniform(*sizes),
        )

    @classmethod
    def offline(cls, config: OfflineConfig, items: Transitions | Sequences | None = None) -> "TableSpec":
        """Returns a uniform table, which the run sizes to its dataset."""
        return cls(items or Transitions(), Uniform(1, 1, config.batch_size))

    def sampled_evenly(self) -> "TableSpec":
        """Returns the same table without priorities."""
        if not isinstance(own := self.sampling, Prioritized):
            return self
        return replace(self, sampling=Uniform(own.capacity, own.min_size, own.samples_per_insert))

    @property
    def has_own_adder(self) -> bool:
        return self.adder is not WindowAdder

    @property
    def on_policy(self) -> bool:
        """Whether only the parameters that made an item may learn from it."""
        return isinstance(self.sampling, Queue) and self.sampling.on_policy


@dataclass(frozen=True)
class SideTable:
    """One more table of the main table's kind of item. Once it has its `min_size`, it gives `share` of each batch.

    Actors fill it through `adder(items)`. Without one they leave it alone, as for demonstrations that you insert.
    """

    sampling: Uniform
    share: float
    adder: MakeAdder | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sampling, Uniform) or not 0 < self.share < 1:
            raise TroupeError("a side table needs Uniform or Prioritized sampling, and a share between 0 and 1.")
        if self.sampling.min_size > self.sampling.capacity:
            raise TroupeError("a side table's min_size is above its capacity, so it could never hold that many.")


def side_rows(side: SideTable, batch_size: int) -> int:
    """Returns a side table's share of a batch, which is at least one row."""
    return max(round(side.share * batch_size), 1)


def capacity_to_keep(items: int) -> int:
    """Returns a capacity that loses none of these items. Shards fill in turns, so each needs room for one turn more."""
    return items + items // 10 + 1
