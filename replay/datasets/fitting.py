"""A dataset as a run reads it."""

import dataclasses

from ...environments.conversion import make_spec
from ...environments.observations import allow_all
from ...environments.reading import Reading
from ...environments.spec import EnvironmentSpec
from .episodes import Dataset


def fit_dataset(dataset: Dataset, spec: EnvironmentSpec | None, reading: Reading) -> Dataset:
    """With the run's `spec`, or else with one settled on the first episode. It holds no masks from `info`."""
    if spec is None:
        declared = make_spec(dataset.spec.observation, dataset.spec.action, f"dataset {dataset.name}", reading)
        spec = reading.settle(declared, dataset.name, dataset.episodes[0].observations)
    episodes = dataset.episodes
    if spec.adds_mask:
        episodes = [
            each._replace(observations=spec.with_mask(each.observations, allow_all(spec, len(each.rewards) + 1)))
            for each in episodes
        ]
    return dataclasses.replace(dataset, spec=spec, episodes=episodes)
