"""A pool steps several environments and stacks what they return. It does not reset by itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .observations import BadObservationError, ObservationReader
from .spaces import EnvironmentSpec, Nest, Space, map_spaces
from .suites import EnvironmentSource


class Outcome(NamedTuple):
    observation: Nest
    reward: np.ndarray
    discount: np.ndarray
    last: np.ndarray


class BadOutputError(Exception):
    """Environment `args[0]` of a pool returned what `args[1]` describes."""


class Pool(Protocol):
    spec: EnvironmentSpec

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest: ...

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome: ...

    def close(self) -> None: ...


class LocalPool:
    """Environments in this process."""

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int]) -> None:
        self.environments = [source.make(seed) for seed in seeds]
        self.spec = self.environments[0].spec
        self._reader = ObservationReader(self.spec.observation)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        pairs = zip(indices, seeds, strict=True)
        return self._stack([self._observe(index, self.environments[index].reset(seed)) for index, seed in pairs])

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        observations, scalars = [], []
        for index, action in zip(indices, self._unstack(actions, len(indices)), strict=True):
            observation, reward, discount, last = self.environments[index].step(action)
            observations.append(self._observe(index, observation))
            scalars.append((reward if isinstance(reward, float) else _scalar(index, reward), discount, last))
        reward, discount, last = np.array(scalars, np.float64).T
        return Outcome(self._stack(observations), reward, discount.astype(np.float32), last.astype(bool))

    def close(self) -> None:
        for environment in self.environments:
            environment.close()

    def _observe(self, index: int, raw: Any) -> Nest:
        try:
            return self._reader.read(raw)
        except BadObservationError as error:
            raise BadOutputError(index, str(error)) from None

    def _stack(self, observations: list[Nest]) -> Nest:
        return map_spaces(lambda _, *rows: np.array(rows), self.spec.observation, *observations)

    def _unstack(self, actions: Nest, count: int) -> Sequence[Nest]:
        columns = map_spaces(_rows, self.spec.action, actions)
        if isinstance(self.spec.action, Space):
            return columns
        return [map_spaces(lambda _, each, row=row: each[row], self.spec.action, columns) for row in range(count)]


def _rows(space: Space, batch: np.ndarray) -> Sequence[Any]:
    if space.kind == "Discrete":
        return batch.tolist()
    return list(batch) if space.shape else [np.array(value) for value in batch]


def _scalar(index: int, reward: Any) -> float:
    value = np.asarray(reward)
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise BadOutputError(index, f"the reward is {reward!r:.60}, not one number")
    return float(value.item())
