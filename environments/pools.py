"""A pool steps several environments and stacks what they return. It does not reset by itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .spaces import EnvironmentSpec, Nest, Space, by_path, map_spaces, paths_of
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
        self._paths = paths_of(self.spec.observation, "observation")
        space = self.spec.observation
        self._box = space if isinstance(space, Space) and space.is_continuous else None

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
        """Copied at once, since an environment may write its next observation into the same array."""
        if (box := self._box) and type(raw) is np.ndarray and raw.shape == box.shape and raw.dtype.kind in "fu":
            return raw.astype(box.observed_dtype)
        return self._observe_nest(index, raw)

    def _observe_nest(self, index: int, raw: Any) -> Nest:
        def observe(space: Space, path: str, value: Any) -> np.ndarray:
            try:
                seen = np.array(value, space.observed_dtype if space.is_continuous else np.float64)
            except (TypeError, ValueError):
                raise BadOutputError(index, f"{path} is {value!r:.60}, but its space is {space}") from None
            if seen.shape != space.shape:
                raise BadOutputError(index, f"{path} has shape {seen.shape}, but its space is {space}")
            if space.is_continuous:
                return seen
            if not ((seen >= space.low) & (seen <= space.high)).all():
                raise BadOutputError(index, f"{path} is {value!r:.60}, outside its space {space}")
            return space.observe(seen)

        try:
            return map_spaces(observe, self.spec.observation, self._paths, raw)
        except (KeyError, IndexError, TypeError, ValueError):
            expected = ", ".join(by_path(self.spec.observation, "observation"))
            raise BadOutputError(index, f"the observation {raw!r:.60} does not consist of {expected}") from None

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
