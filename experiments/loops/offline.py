"""Learn from a dataset, through a table like any other."""

import dataclasses
from pathlib import Path
from typing import Any

from ...agents.parts import Blueprint
from ...replay.datasets.episodes import Dataset, to_transitions
from ...replay.items import Transition
from ...replay.tables import Transitions, Uniform
from ...runtime.errors import TroupeError
from ...runtime.seeds import Stream
from ..training import Training


@dataclasses.dataclass(frozen=True)
class OfflineData:
    training: Transition
    validation: Transition | None
    sampling: Uniform

    @classmethod
    def of(cls, dataset: Dataset, blueprint: Blueprint) -> "OfflineData":
        items, sampling = blueprint.agent.table.items, blueprint.agent.table.sampling
        if not isinstance(items, Transitions) or not isinstance(sampling, Uniform):
            raise TroupeError(
                f"{blueprint.run.agent} learns from its own sequences, not from a dataset. Try bc or crr."
            )
        fraction = getattr(blueprint.config, "validation_fraction", 0.0)
        training, held_out = dataset.split(fraction, (blueprint.run.seed, Stream.SPLIT))
        transitions = to_transitions(training, dataset.spec, items)
        validation = to_transitions(held_out, dataset.spec, items) if held_out else None
        return cls(transitions, validation, dataclasses.replace(sampling, capacity=transitions.size))


class Offline:
    def __init__(self, training: Training, data: OfflineData) -> None:
        self._training, self._validation = training, data.validation
        if not training.table.size():
            training.table.insert(data.training)

    def is_finished(self) -> bool:
        return self._training.steps >= self._training.run.steps

    def round(self) -> None:
        training = self._training
        training.learn(training.table.sample(training.learner.items_per_call), training.progress)

    def evaluate(self) -> None:
        self._training.evaluate()

    def metrics(self) -> dict[str, float]:
        if self._validation is None:
            return {}
        measured = self._training.learner.measure(self._validation, self._training.progress)
        return {f"validation/{name}": value for name, value in measured.items()}

    def stop(self) -> None:
        """Nothing runs between rounds."""

    def state(self, folder: Path) -> dict[str, Any]:
        return {"replay": self._training.table.save(folder)}
