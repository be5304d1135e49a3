"""A dataset from its name, whichever format it is in."""

from pathlib import Path

from ...environments.spaces import EnvironmentSpec
from ...runtime.errors import TroupeError
from .episodes import Dataset
from .minari_format import read_minari
from .npz import read_npz


def is_npz(name: str) -> bool:
    return name.lower().endswith(".npz") or Path(name).is_file()


def load_dataset(name: str, spec: EnvironmentSpec | None, env: str | None) -> Dataset:
    dataset = read_npz(Path(name), spec) if is_npz(name) else read_minari(name)
    if spec and (difference := dataset.spec.difference(spec, "the dataset", str(env))):
        raise TroupeError(f"dataset {name} does not match the environment, from episode 0 on: {difference}.")
    return dataset
