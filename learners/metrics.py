"""Metrics are sums of numerators and denominators, so that they add up across updates, devices and calls."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .recipe import Ratio, check_metric_names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    sums: Any  # [..., len(names), 2]

    @classmethod
    def of(cls, metrics: Mapping[str, Any]) -> "Metrics":
        """Makes metrics of values and ratios. A value counts as a ratio over 1."""
        pairs = [value if isinstance(value, Ratio) else (value, 1) for value in metrics.values()]
        numbers = [jnp.asarray(number, jnp.float32) for pair in pairs for number in pair]
        return cls(tuple(metrics), jnp.array(numbers, jnp.float32).reshape(-1, 2))

    @classmethod
    def join(cls, parts: Sequence["Metrics"]) -> "Metrics":
        names = tuple(name for part in parts for name in part.names)
        check_metric_names(names)
        return cls(names, jnp.concatenate([part.sums for part in parts]))

    def total(self) -> "Metrics":
        return Metrics(self.names, self.sums.sum(axis=tuple(range(self.sums.ndim - 2))))


class MetricTotals:
    """Adds up the metrics of many calls, and leaves them on the device until they are read."""

    _MOST_WAITING = 256

    def __init__(self) -> None:
        self._waiting: list[Metrics] = []
        self._totals: dict[str, np.ndarray] = {}

    def add(self, metrics: Metrics) -> None:
        self._waiting.append(metrics)
        if len(self._waiting) >= self._MOST_WAITING:
            self._fetch()

    def means(self) -> dict[str, float]:
        """Returns the means since the last `take`."""
        self._fetch()
        return {name: float(above / below) for name, (above, below) in self._totals.items() if below}

    def take(self) -> dict[str, float]:
        means, self._totals = self.means(), {}
        return means

    def _fetch(self) -> None:
        waiting, self._waiting = self._waiting, []
        for metrics in waiting:
            sums = Metrics(metrics.names, np.asarray(metrics.sums, np.float64)).total().sums
            for name, pair in zip(metrics.names, sums, strict=True):
                self._totals[name] = self._totals.get(name, 0) + pair
