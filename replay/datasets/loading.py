"""A dataset from its name, whichever format it is in."""

from pathlib import Path

from ...environments.specs.reading import Reading
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ...runtime.file_formats import format_in_name
from .episodes import Dataset
from .fitting import fit_dataset
from .minari_format import minari_folder, read_minari
from .npz import read_npz


def is_npz(name: str) -> bool:
    return name.lower().endswith(".npz") or Path(name).is_file()


def unused_destination(name: str) -> Path:
    """Where a new dataset of this name goes."""
    if not is_npz(name) and (ending := format_in_name(Path(name))):
        raise TroupeError(
            f"Troupe does not write datasets as {ending}. Name an .npz file, a Minari id such as NAME-v0, or a folder."
        )
    if (destination := Path(name) if is_npz(name) else minari_folder(name)).exists():
        raise TroupeError(f"{destination} already exists, and is never overwritten. Choose another --dataset.")
    return destination


def load_dataset(
    name: str, spec: EnvironmentSpec | None, env: str | None, reading: Reading | None = None, for_cloning: bool = False
) -> Dataset:
    """Its masks are read if `spec` has masks beside its observations, or without a `spec` if `reading` allows.

    With `for_cloning`, an .npz file needs only observations and actions.
    """
    reading, declared = reading or Reading(), spec and spec.declared()
    masks = spec.adds_mask if spec else reading.masks
    if is_npz(name):
        dataset = read_npz(Path(name), declared, reading.keys, masks, for_cloning)
    else:
        dataset = read_minari(name, declared, reading.keys, masks)
    pairs = [(dataset.spec.declared(), declared), *([(dataset.spec, spec)] if dataset.spec.adds_mask else [])]
    for own, wanted in pairs:
        if wanted and (difference := own.difference(wanted, "the dataset", env or "the run")):
            raise TroupeError(f"dataset {name} does not match the environment, from episode 0 on: {difference}.")
    return fit_dataset(dataset, spec, reading)
