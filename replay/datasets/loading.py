"""Loads a dataset by its name, in either format, and fits it to a run's spaces."""

import dataclasses
from pathlib import Path

from ...environments.specs.conversion import make_spec
from ...environments.specs.observations import allow_all
from ...environments.specs.reading import Reading
from ...environments.specs.spaces import MASK
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ...runtime.files import format_in_name
from .episodes import Dataset
from .minari_format import minari_folder, read_minari
from .npz import read_npz


def is_npz(name: str) -> bool:
    return name.lower().endswith(".npz") or Path(name).is_file()


def unused_destination(name: str) -> Path:
    """Returns where a new dataset of this name goes."""
    if not is_npz(name) and (ending := format_in_name(Path(name))):
        raise TroupeError(
            f"Troupe does not write datasets as {ending}. Name an .npz file, a Minari id such as NAME-v0, or a folder."
        )
    if (destination := Path(name) if is_npz(name) else minari_folder(name)).exists():
        raise TroupeError(f"{destination} already exists, and is never overwritten. Choose another --dataset.")
    return destination


def load_dataset(
    name: str,
    spec: EnvironmentSpec | None,
    env: str | None,
    reading: Reading | None = None,
    for_cloning: bool = False,
    needs_rewards: bool = True,
) -> Dataset:
    """Loads a dataset with the run's `spec`, or without one with a spec that is settled on the first episode.

    Its masks are read if `spec` adds masks to its observations, or without a `spec` if `reading` allows them.
    With `for_cloning`, an .npz file needs only observations and actions. Without `needs_rewards`, it may lack those.
    """
    reading, declared = reading or Reading(), spec and spec.declared()
    masks = spec.adds_mask if spec else reading.masks
    if is_npz(name):
        dataset = read_npz(Path(name), declared, reading.keys, masks, for_cloning, needs_rewards)
    else:
        dataset = read_minari(name, declared, reading.keys, masks)
    own = dataset.spec
    if spec is None:
        declared = make_spec(own.declared().observation, own.action, f"dataset {name}", reading)
        spec = reading.settle(declared, dataset.name, own.without_mask(dataset.episodes[0].observations))
        spec = spec.adding_mask(own.observation[MASK]) if own.adds_mask else spec
    elif difference := own.difference(spec if own.adds_mask else spec.declared(), "the dataset", env or "the run"):
        raise TroupeError(f"dataset {name} does not match the environment, from episode 0 on: {difference}.")
    if own.adds_mask or not spec.adds_mask:
        return dataclasses.replace(dataset, spec=spec)
    episodes = [
        each._replace(observations=spec.with_mask(each.observations, allow_all(spec, len(each.rewards) + 1)))
        for each in dataset.episodes
    ]
    return Dataset(dataset.name, spec, episodes, lacks_masks=True)
