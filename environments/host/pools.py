"""A pool resets and steps several environments, and stacks what they return. It starts no episode by itself."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import dm_env
import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.interrupts import releasing
from ..episodes.info import Info, InfoReader, success_in
from ..specs.checks import BadValueError
from ..specs.observations import BadRowError, ObservationReader
from ..specs.spaces import Nest, Space, map_spaces, take_rows
from ..specs.spec import EnvironmentSpec
from ..suites.sources import EnvironmentSource
from .adapters import Environment, explained
from .calls import Call
from .running_statistics import refusing_running_statistics
from .wrappers import layers_of

_MOST_INSTANCES = 65_536
_STEP_TYPES = np.array([dm_env.StepType.MID, dm_env.StepType.LAST], np.int8)
_in_use: dict[int, Any] = {}  # the environments of all open pools, by id. Holding one keeps its id from being reused


class Outcome(NamedTuple):
    """One step of some environments of a pool, with a row for each."""

    observation: Nest
    reward: np.ndarray
    discount: np.ndarray
    last: np.ndarray
    score: np.ndarray  # what an episode's return sums: the reward before any clipping
    info: np.ndarray | None  # the rows from `InfoReader`, or None if there is nothing to report
    unknown_rows: np.ndarray | None = None  # see `BatchedEnvironment`


class BadOutputError(Exception):
    """Environment `args[0]` of a pool returned what `args[1]` describes."""


class Pool(Protocol):
    """Indices are in rising order. `call` reaches every environment, and `render` draws the first."""

    spec: EnvironmentSpec
    steps_rows_alone: bool  # whether `step` can take only some of the environments

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest: ...
    def step(self, indices: Sequence[int], actions: Nest) -> Outcome: ...
    def call(self, call: Call) -> None: ...
    def render(self) -> np.ndarray | None: ...
    def close(self) -> None: ...


class LocalPool:
    """Steps single environments one after another, in this process."""

    steps_rows_alone = True

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int]) -> None:
        self.environments: list[Environment] = []
        self.after_each_close: Callable[[], None] = lambda: None
        self._closing = contextlib.ExitStack()
        self._has_keys = bool(source.reading.info)
        self._info = InfoReader(source.reading.info, source.name, source.reading.needs_info)
        try:
            for seed in seeds:
                self._closing.callback(lambda: self.after_each_close())
                self._add(source.make(seed), source.name)
                check_count(source.name, len(seeds))  # only now is it known not to be written in JAX
            self._closing.enter_context(refusing_running_statistics(self.environments[0].instance, source.name))
            self.spec = self.environments[0].settle_spec()
        except BaseException:
            self.close()
            raise
        self._reader = ObservationReader(self.spec)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        observations = []
        try:
            for index, seed in zip(indices, seeds, strict=True):
                observations.append(self._reader.copy(*self.environments[index].reset(seed)))
        except BadValueError as error:
            raise BadOutputError(index, explained(error)) from None
        return self._stack(indices, observations)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        observations, rewards, discounts, ended, reported, copy = [], [], [], [], {}, self._reader.copy
        try:
            for index, action in zip(indices, split_actions(self.spec.action, actions, len(indices)), strict=True):
                observation, reward, discount, last, info = self.environments[index].step(action)
                observations.append(copy(observation, info, last and not discount))
                rewards.append(reward)
                discounts.append(discount)
                ended.append(last)
                if self._has_keys or (info and success_in(info) is not None):
                    reported[index] = self._info.read(index, info, last)
        except BadValueError as error:
            raise BadOutputError(index, explained(error)) from None
        rows = np.array([reported.get(index, [np.nan]) for index in indices]) if reported else None
        stacked, scores = self._stack(indices, observations), np.array(rewards, np.float64)
        return Outcome(stacked, scores, np.array(discounts, np.float32), np.array(ended, bool), scores, rows)

    def call(self, call: Call) -> None:
        for environment in self.environments:
            call.make_on(environment.instance)

    def render(self) -> np.ndarray | None:
        return self.environments[0].render()

    def close(self) -> None:
        """Closes every environment, even if one of them fails to close."""
        with releasing():
            self._closing.close()

    def _add(self, environment: Environment, name: str) -> None:
        *_, core = layers_of(environment.instance)
        if id(core) in _in_use:
            raise TroupeError(
                f"{name} returns the same {type(core).__name__} each time, but every environment of a batch, and "
                "each evaluation, needs its own. Make a new one inside the function, as in "
                "`lambda: gymnasium.make(ID)`."
            )
        _in_use[id(core)] = core
        self._closing.callback(_in_use.pop, id(core))
        self._closing.callback(environment.close)
        self.environments.append(environment)

    def _stack(self, indices: Sequence[int], observations: list[Any]) -> Nest:
        try:
            return self._reader.stack(observations)
        except BadRowError as error:
            raise BadOutputError(indices[error.args[0]], explained(error.args[1])) from None


def check_count(name: str, count: int) -> None:
    if count > _MOST_INSTANCES:
        raise TroupeError(
            f"num_envs is {count:,}, but a process makes at most {_MOST_INSTANCES:,} instances of {name}. Lower it, "
            "or use an environment written in JAX, which steps a batch as one array."
        )


def read_infos(reader: InfoReader, indices: Sequence[int], infos: Sequence[Info], last: np.ndarray) -> np.ndarray:
    """Reads the info of each of these environments."""
    rows = []
    for index, info, has_ended in zip(indices, infos, last, strict=True):
        try:
            rows.append(reader.read(index, info, has_ended))
        except BadValueError as error:
            raise BadOutputError(index, str(error)) from None
    return np.array(rows)


def split_actions(spaces: Nest, batch: Nest, count: int) -> Sequence[Nest]:
    """Returns each environment's action. A `Discrete` one keeps a type other than int64, as dm_env demands."""
    if not isinstance(spaces, Space):
        columns = map_spaces(lambda space, part: split_actions(space, part, count), spaces, batch)
        return [take_rows(spaces, columns, row) for row in range(count)]
    if spaces.kind == "Discrete":
        return batch.tolist() if spaces.dtype == np.int64 else list(batch)
    return [batch[row] for row in range(count)] if spaces.shape else [np.array(value) for value in batch]


def time_step(last: np.ndarray, reward: np.ndarray, discount: np.ndarray, observation: Nest) -> dm_env.TimeStep:
    return dm_env.TimeStep(_STEP_TYPES.take(last), reward, discount, observation)
