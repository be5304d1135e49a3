"""A pool steps several environments and stacks what they return. It does not reset by itself."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...runtime.closing import releasing
from ...runtime.errors import TroupeError
from ..episodes.info import BadInfoError, InfoReader, success_in
from ..specs.observations import BadObservationError, MaskedObservationReader
from ..specs.spaces import MASK, Nest, Space, map_spaces
from ..specs.spec import EnvironmentSpec
from ..suites.sources import EnvironmentSource
from .adapters import Environment, Info, explained
from .calls import Call
from .running_statistics import StatisticsWatch
from .wrappers import layers_of

MOST_INSTANCES = 65_536
_in_use: dict[int, Any] = {}  # what open pools hold, by id. Holding it keeps its id from passing to another


class Outcome(NamedTuple):
    observation: Nest
    reward: np.ndarray
    discount: np.ndarray
    last: np.ndarray
    score: np.ndarray  # what an episode's return sums: the reward before any clipping
    info: np.ndarray | None  # a row from `InfoReader` for each environment; None where there is nothing to report


class BadOutputError(Exception):
    """Environment `args[0]` of a pool returned what `args[1]` describes."""


class Pool(Protocol):
    spec: EnvironmentSpec
    steps_rows_alone: bool  # if not, `step` takes all of them

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest: ...

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome: ...

    def call(self, call: Call) -> None:
        """On every environment."""

    def render(self) -> np.ndarray | None:
        """A frame of the first environment."""

    def close(self) -> None: ...


class LocalPool:
    """Environments in this process."""

    steps_rows_alone = True

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int]) -> None:
        self.environments: list[Environment] = []
        self.after_each_close: Callable[[], None] = lambda: None
        self._closing = contextlib.ExitStack()
        self._has_keys = bool(source.reading.info)
        self._info = InfoReader(source.reading.info, source.name, source.reading.needs_info)
        self._statistics = StatisticsWatch(source.name, source.reading.spec)
        try:
            for seed in seeds:
                self._take(source.make(seed), source.name)
                check_count(source.name, len(seeds))  # only now is it known not to be written in JAX
            self._statistics.add(self.environments[0].instance)
            self.spec = source.reading.spec or self.environments[0].settle_spec()
            self._reader, seen = MaskedObservationReader(self.spec), self.spec.observation
            is_plain = isinstance(seen, Space) and seen.observed_dtype == np.float32
            self._plain_form = (seen.shape, "f") if is_plain else None
        except BaseException:
            self.close()
            raise

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        pairs = zip(indices, seeds, strict=True)
        return self._stack([self._observe(index, *self.environments[index].reset(seed)) for index, seed in pairs])

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        observations, scalars, reported = [], [], {}
        for index, action in zip(indices, self._unstack(actions, len(indices)), strict=True):
            observation, reward, discount, last, info = self.environments[index].step(action)
            observations.append(self._observe(index, observation, info, last and not discount))
            scalars.append((reward if isinstance(reward, float) else _scalar(index, reward), discount, last))
            if self._has_keys or success_in(info) is not None:
                reported[index] = read_info(self._info, index, info, last)
        self._statistics.after_step()
        reward, discount, last = np.array(scalars, np.float64).T
        rows = np.array([reported.get(index, [np.nan]) for index in indices]) if reported else None
        return Outcome(self._stack(observations), reward, discount.astype(np.float32), last.astype(bool), reward, rows)

    def call(self, call: Call) -> None:
        for environment in self.environments:
            call.make_on(environment.instance)

    def render(self) -> np.ndarray | None:
        return self.environments[0].render()

    def close(self) -> None:
        """Close every environment, even if one of them fails to."""
        with releasing():
            self._closing.close()

    def _take(self, environment: Environment, name: str) -> None:
        *_, core = layers_of(environment.instance)
        if id(core) in _in_use:
            raise TroupeError(
                f"{name} returns the same {type(core).__name__} each time, but every environment of a batch, and "
                "each evaluation, needs its own. Make a new one inside the function, as in "
                "`lambda: gymnasium.make(ID)`."
            )
        _in_use[id(core)] = core
        self._closing.callback(_in_use.pop, id(core))
        self._closing.callback(lambda: self.after_each_close())
        self._closing.callback(environment.close)
        self.environments.append(environment)

    def _observe(self, index: int, raw: Any, info: Info, is_terminal: bool = False) -> Nest:
        if type(raw) is np.ndarray and (raw.shape, raw.dtype.kind) == self._plain_form and MASK not in info:
            return raw.astype(np.float32)  # all that the reader would do
        try:
            return self._reader.read(raw, info.get(MASK), is_terminal)
        except BadObservationError as error:
            raise BadOutputError(index, explained(error)) from None

    def _stack(self, observations: list[Nest]) -> Nest:
        return map_spaces(lambda _, *rows: np.array(rows), self.spec.observation, *observations)

    def _unstack(self, actions: Nest, count: int) -> Sequence[Nest]:
        columns = map_spaces(_rows, self.spec.action, actions)
        if isinstance(self.spec.action, Space):
            return columns
        return [map_spaces(lambda _, each, row=row: each[row], self.spec.action, columns) for row in range(count)]


def check_count(name: str, count: int) -> None:
    if count > MOST_INSTANCES:
        raise TroupeError(
            f"num_envs is {count:,}, but a process makes at most {MOST_INSTANCES:,} instances of {name}. Lower it, "
            "or use an environment written in JAX, which steps a batch as one array."
        )


def read_info(reader: InfoReader, index: int, info: Info, last: bool) -> list[float]:
    try:
        return reader.read(index, info, last)
    except BadInfoError as error:
        raise BadOutputError(index, str(error)) from None


def _rows(space: Space, batch: np.ndarray) -> Sequence[Any]:
    if space.kind == "Discrete":
        return batch.tolist()
    return list(batch) if space.shape else [np.array(value) for value in batch]


def _scalar(index: int, reward: Any) -> float:
    value = np.asarray(reward)
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise BadOutputError(index, f"the reward is {reward!r:.60}, not one number")
    return float(value.item())
