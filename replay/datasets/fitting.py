"""A dataset as a run reads it."""

import dataclasses

from ...environments.specs.conversion import make_spec
from ...environments.specs.observations import allow_all
from ...environments.specs.reading import Reading
from ...environments.specs.spaces import MASK
from ...environments.specs.spec import EnvironmentSpec
from .episodes import Dataset


def fit_dataset(dataset: Dataset, spec: EnvironmentSpec | None, reading: Reading) -> Dataset:
    """With the run's `spec`, or else with one settled on the first episode."""
    own = dataset.spec
    if spec is None:
        declared = make_spec(own.declared().observation, own.action, f"dataset {dataset.name}", reading)
        spec = reading.settle(declared, dataset.name, own.without_mask(dataset.episodes[0].observations))
        spec = spec.adding_mask(own.observation[MASK]) if own.adds_mask else spec
    if own.adds_mask or not spec.adds_mask:
        return dataclasses.replace(dataset, spec=spec)
    episodes = [
        each._replace(observations=spec.with_mask(each.observations, allow_all(spec, len(each.rewards) + 1)))
        for each in dataset.episodes
    ]
    return Dataset(dataset.name, spec, episodes, lacks_masks=True)
