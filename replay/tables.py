"""What an agent asks of replay, and the interface that both back ends give."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..configs.agent import OfflineConfig, OffPolicyConfig
from ..runtime.errors import TroupeError
from .items import Item

SMALLEST_PRIORITY = 1e-6  # an item of priority 0 would never be sampled again


@dataclass(frozen=True)
class Transitions:
    """Items are `Transition`s of up to `n_step` steps."""

    n_step: int = 1
    discount: float = 0.99
    reward_clip: float | None = None


@dataclass(frozen=True)
class Sequences:
    """Items are `Trajectory`s of `length` steps, one starting every `period` steps."""

    length: int
    period: int
    reward_clip: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.period <= self.length:
            raise TroupeError(f"a sequence period of {self.period} must be from 1 to the length, {self.length}.")


@dataclass(frozen=True)
class Uniform:
    """The newest `capacity` items, sampled with replacement."""

    capacity: int
    min_size: int
    samples_per_insert: float


@dataclass(frozen=True)
class Prioritized(Uniform):
    """Sampled in proportion to priority ** priority_exponent (Schaul et al., 2016)."""

    priority_exponent: float = 0.6
    importance_exponent: float = 0.4

    def weights(self, probabilities: np.ndarray, progress: float) -> np.ndarray:
        """Importance weights, whose largest is 1 along the last axis. Their exponent rises to 1."""
        exponent = self.importance_exponent + (1 - self.importance_exponent) * progress
        return ((probabilities.min(axis=-1, keepdims=True) / probabilities) ** exponent).astype(np.float32)


@dataclass(frozen=True)
class Queue:
    """Each item is used once, in order. If `on_policy`, only by the parameters that made it."""

    on_policy: bool = False


@dataclass(frozen=True)
class TableSpec:
    items: Transitions | Sequences
    sampling: Uniform | Queue

    @classmethod
    def off_policy(cls, config: OffPolicyConfig, items: Sequences | None = None) -> "TableSpec":
        """The table that the config describes, of n-step transitions unless `items` is given."""
        sizes = (config.replay_size, config.min_replay_size, config.samples_per_insert)
        exponents = (config.priority_exponent, config.importance_exponent)
        return cls(
            items or Transitions(config.n_step, config.discount, config.reward_clip),
            Prioritized(*sizes, *exponents) if config.prioritized else Uniform(*sizes),
        )

    @classmethod
    def offline(cls, config: OfflineConfig, items: Transitions | None = None) -> "TableSpec":
        """A uniform table, which the run sizes to its dataset."""
        return cls(items or Transitions(), Uniform(1, 1, config.batch_size))

    @property
    def on_policy(self) -> bool:
        return isinstance(self.sampling, Queue) and self.sampling.on_policy


class Sample(NamedTuple):
    items: Item
    keys: np.ndarray  # uint64, so they stay on the host
    probabilities: np.ndarray


class Table(Protocol):
    def insert(self, items: Item, priority: float = 1.0) -> None: ...

    def sample(self, count: int) -> Sample:
        """`count` items, drawn from everything inserted before the call."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Keys whose items have left the table are ignored."""

    def size(self) -> int: ...

    def save(self, folder: Path) -> dict[str, Any]:
        """The table's state for a checkpoint. A back end may also write files into `folder`."""

    def close(self) -> None: ...
