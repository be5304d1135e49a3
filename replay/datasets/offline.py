"""Turns a dataset into the items of an offline agent's table."""

import dataclasses
import math
from collections.abc import Sequence

from ...runtime.errors import TroupeError
from ..items import Transition, Transitions
from ..table_specs import TableSpec, Uniform, capacity_to_keep
from .episodes import Dataset, to_transitions


@dataclasses.dataclass(frozen=True)
class OfflineData:
    training: Transition
    validation: Transition | None
    sampling: Uniform  # sized to hold it all, with no limit on samples

    @classmethod
    def of(
        cls, dataset: Dataset, table: TableSpec, agent: str, validation_fraction: float, seed: Sequence[int]
    ) -> "OfflineData":
        if not isinstance(table.items, Transitions) or not isinstance(table.sampling, Uniform):
            raise TroupeError(f"{agent} learns from its own sequences, not from a dataset. Try bc, crr or iql.")
        training, held_out = dataset.split(validation_fraction, seed)
        transitions = to_transitions(training, dataset.spec, table.items)
        validation = to_transitions(held_out, dataset.spec, table.items) if held_out else None
        unlimited = dataclasses.replace(table.sampling, min_size=1, samples_per_insert=math.inf)
        return cls(transitions, validation, dataclasses.replace(unlimited, capacity=capacity_to_keep(transitions.size)))
