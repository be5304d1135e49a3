"""Holds a table's named columns, and works out its episodes, its steps and their next observations."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....environments.specs.spaces import Nest, Space, flatten, map_spaces, paths_of
from ....environments.specs.spec import EnvironmentSpec
from ....runtime.errors import TroupeError
from ..npz import DEFAULT_SPEC
from .cells import Cell, LabelReader, NumberReader, ranks_of, whole_numbers_in
from .reading import Table

_MOST_CATEGORIES = 10_000


class Roles(NamedTuple):
    """The user's names of the columns that play each role."""

    observations: Sequence[str]
    actions: Sequence[str]
    reward: Sequence[str]  # one, or none
    terminated: Sequence[str]  # one, or none
    episode: Sequence[str]
    categories: Sequence[str]

    @property
    def with_values(self) -> list[str]:
        return list(dict.fromkeys([*self.observations, *self.actions, *self.reward, *self.terminated]))


@dataclasses.dataclass
class Log:
    """Every array has an entry for each row, sorted by episode, and within one in the table's order."""

    table: str
    roles: Roles
    values: dict[str, np.ndarray]  # float32, by column
    labels: dict[str, list[str]]  # for a column of categories that are not whole numbers: those of 0, 1 and so on
    terminates: np.ndarray
    is_last: np.ndarray  # of its episode

    @classmethod
    def read(cls, open_table: Callable[[], Table], roles: Roles, decimal: str | None) -> "Log":
        of_numbers = NumberReader(table := open_table(), decimal)
        values, episodes, numbers, labels = _read_columns(table, roles, of_numbers)
        if mark := of_numbers.mark_to_read_again_with():
            del values
            return cls.read(open_table, roles, mark)
        of_numbers.check_nothing_is_in_doubt()
        order = np.lexsort(episodes[::-1]) if episodes else np.arange(len(numbers))
        is_last = np.append(np.zeros(len(order) - 1, bool), True)
        while episodes:
            is_last[:-1] |= np.diff(episodes.pop()[order]) != 0
        numbers = numbers[order]
        for name in values:
            values[name] = values[name][order]
        terminates = values[roles.terminated[0]] == 1 if roles.terminated else np.zeros(len(order), bool)
        log = cls(table.name, roles, values, labels, terminates, is_last | terminates)
        log._check(numbers)
        return log

    @property
    def is_step(self) -> np.ndarray:
        """The last row of an episode that did not terminate has no next observation, so it is no step."""
        return ~self.is_last | self.terminates

    @property
    def ends_episode(self) -> np.ndarray:
        """For each step, whether it is the last of its episode."""
        is_step = self.is_step
        return (self.terminates | np.append(~is_step[1:], True))[is_step]

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the arrays of an `.npz` dataset. Only one is in memory at a time."""
        roles, steps = self.roles, np.flatnonzero(self.is_step).astype(np.int32)
        observation, action = self._spaces(roles.observations, is_action=False), self._spaces(roles.actions, True)
        terminations = self.terminates[steps]
        yield from self._parts("observations", observation, roles.observations, steps)
        # No value is taken from the observation after a termination, so the one before it can stand in.
        yield from self._parts("next_observations", observation, roles.observations, steps + ~terminations)
        yield from self._parts("actions", action, roles.actions, steps)
        yield from (("rewards", self.values[name][steps]) for name in roles.reward)
        yield from {"terminations": terminations, "truncations": self.ends_episode & ~terminations}.items()
        if set(roles.observations) & set(roles.categories):  # The arrays alone would not show that.
            yield DEFAULT_SPEC, np.array(json.dumps(EnvironmentSpec(observation, action).to_json()))

    def range_of(self, name: str) -> tuple[float, float]:
        values = self.values[name] if name in self.roles.observations else self.values[name][self.is_step]
        return float(values.min()), float(values.max())

    def _spaces(self, names: Sequence[str], is_action: bool) -> Nest:
        """Returns one space, or if there are both kinds of column, a dict of `categories` and `quantities`."""
        spaces = {}
        for kind, own in self._by_kind(names).items():
            bounds = np.array(list(map(self.range_of, own))).T
            if kind == "quantities":
                spaces[kind] = Space.of("Box", [len(own)], np.float32, *(bounds if is_action else ()))
            elif len(own) > 1:
                spaces[kind] = Space.of("MultiDiscrete", [len(own)], np.int64, *bounds)
            else:
                spaces[kind] = Space.of("Discrete", (), np.int64, *bounds[:, 0])
        return spaces if len(spaces) > 1 else spaces.popitem()[1]

    def _by_kind(self, names: Sequence[str]) -> dict[str, list[str]]:
        categories = [name for name in names if name in self.roles.categories]
        kinds = {"categories": categories, "quantities": [name for name in names if name not in categories]}
        return {kind: own for kind, own in kinds.items() if own}

    def _parts(self, root: str, spaces: Nest, names: Sequence[str], rows: np.ndarray) -> Iterator[tuple[str, Nest]]:
        parts = flatten(spaces, map_spaces(lambda *pair: pair, spaces, paths_of(spaces, root)))
        for (space, path), own in zip(parts, self._by_kind(names).values(), strict=True):
            array = np.empty((len(rows), len(own)), space.dtype)
            for place, name in enumerate(own):
                array[:, place] = self.values[name][rows]
            yield path, array.reshape(len(rows), *space.shape)

    def _check(self, numbers: np.ndarray) -> None:
        roles, is_step = self.roles, self.is_step
        for name, values in self.values.items():
            is_needed = True if name in (*roles.observations, *roles.terminated) else is_step
            faults = {"the cell is empty.": np.isnan(values) & is_needed}
            if name in roles.terminated:
                faults["it must be true or false, or 1 or 0."] = (values != 0) & (values != 1)
            for problem, is_faulty in faults.items():
                if is_faulty.any():
                    raise Cell(self.table, int(numbers[is_faulty].min()), name).error(problem)
        if not is_step.any():
            raise TroupeError(
                f"{self.table}: every episode has one row, so no step has a next observation. --episode must name the "
                "column that is the same in all rows of an episode."
            )


def _read_columns(
    table: Table, roles: Roles, of_numbers: NumberReader
) -> tuple[dict[str, np.ndarray], list[np.ndarray], np.ndarray, dict[str, list[str]]]:
    """Returns the values, each row's rank in every column of `episode`, the rows' numbers, and categories' labels."""
    readers = {name: LabelReader(table, ignores_case=True) for name in roles.categories}
    of_episodes = {name: LabelReader(table, ignores_case=False) for name in roles.episode}
    values: dict[str, list[np.ndarray]] = {name: [] for name in roles.with_values}
    episodes: dict[str, list[np.ndarray]] = {name: [] for name in roles.episode}
    numbers = []
    for rows in table.batches:
        numbers.append(rows.numbers.astype(np.int32))
        for name, parts in values.items():
            parts.append(readers.get(name, of_numbers).read(rows, name))
        for name, parts in episodes.items():
            parts.append(codes := of_episodes[name].read(rows, name))
            if codes.min() < 0:
                raise Cell(table.name, int(rows.numbers[codes.argmin()]), name).error("the cell is empty.")
    if not numbers:
        raise TroupeError(f"{table.name} has no rows.")
    joined = {name: np.concatenate(values.pop(name)) for name in roles.with_values}
    labels: dict[str, list[str]] = {}
    for name, reader in readers.items():
        whole = whole_numbers_in(reader.labels)
        meant = np.array(whole or ranks_of(reader.labels))
        if len(meant) and np.ptp(meant) >= _MOST_CATEGORIES:
            raise TroupeError(
                f"{table.name}: the column '{name}' spans {np.ptp(meant) + 1:,} categories, and the limit is "
                f"{_MOST_CATEGORIES:,}. If it holds a quantity, leave it out of --categories."
            )
        joined[name] = np.append(meant, np.nan).astype(np.float32)[joined[name]]
        labels |= {} if whole else {name: [reader.labels[place] for place in np.argsort(meant)]}
    ranks = [ranks_of(of_episodes[name].labels)[np.concatenate(episodes.pop(name))] for name in roles.episode]
    return joined, ranks, np.concatenate(numbers), labels
