"""Datasets in Minari's format, by id or by folder."""

import json
import os
import re
import tempfile
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from ...environments.conversion import make_spec, to_gymnasium
from ...environments.observations import pick_parts
from ...environments.reading import Reading
from ...runtime.environment_variables import environment_variables
from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from .episodes import Dataset, Episode

_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def _minari() -> ModuleType:
    import_extra("h5py", "minari", "a Minari dataset")
    return import_extra("minari", "minari", "a Minari dataset")


def minari_folder(name: str) -> Path:
    """Where the dataset with this id or path lies, or would lie."""
    _minari()
    if Path(name).exists() or not _ID.fullmatch(name):
        return Path(name)
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets") / name


def read_minari(name: str, keys: tuple[str, ...] = ()) -> Dataset:
    minari, folder = _minari(), minari_folder(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if (folder / "run.json").is_file():
        raise TroupeError(f"{name} is a run, not a dataset. `troupe record` makes a dataset of its episodes.")
    if not (folder / "metadata.json").is_file():
        hint = suggestion(name, minari.list_local_datasets()) or " `minari download ID` fetches a published one."
        raise TroupeError(f"dataset {name} does not exist: {folder} holds no Minari metadata.json.{hint}")
    episodes: list[Episode] = []
    try:
        _check_format(name, json.loads((folder / "metadata.json").read_bytes()))
        source = minari.MinariDataset(folder.absolute())  # Arrow would take `a:b` for a URI
        spec = make_spec(source.observation_space, source.action_space, f"dataset {name}", Reading(keys, masks=False))
        for episode in source.iterate_episodes():
            if not len(episode.terminations) == len(episode.truncations) == len(episode.rewards):
                raise TroupeError(
                    f"dataset {name}, episode {len(episodes)}: rewards, terminations and truncations differ in length."
                )
            terminated = bool(np.any(episode.terminations[-1:]))
            observations = pick_parts(spec.observation, episode.observations)
            episodes.append(Episode(observations, episode.actions, episode.rewards, terminated))
    except (ImportError, gymnasium.error.Error) as error:
        raise TroupeError(f"dataset {name} needs a package that is not installed: {error}") from None
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise TroupeError(f"dataset {name}, episode {len(episodes)}: cut short or damaged ({error}).") from None
    return Dataset(name, spec, episodes)


def _check_format(name: str, metadata: dict[str, Any]) -> None:
    minari, version, storage = _minari(), metadata["minari_version"], metadata["data_format"]
    if version not in minari.supported_dataset_versions:
        raise TroupeError(
            f"dataset {name} was written by Minari {version}, which the installed Minari {minari.__version__} does not "
            "read. If it is newer, run `pip install --upgrade minari`; if older, get a later version of the dataset."
        )
    if storage in ("arrow", "parquet"):
        import_extra("pyarrow", "minari", f"a Minari dataset stored as {storage}")
    elif storage != "hdf5":
        raise TroupeError(f"dataset {name} is stored as {storage}. Troupe reads Minari's hdf5, arrow and parquet.")


def write_minari(name: str, dataset: Dataset, env_id: str | None) -> None:
    minari, folder = _minari(), minari_folder(name).absolute()
    dataset_id = name if _ID.fullmatch(name) else folder.name if _ID.fullmatch(folder.name) else "recorded-v0"
    buffers = []
    for index, episode in enumerate(dataset.episodes):
        last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                id=index,
                observations=episode.observations,
                actions=episode.actions,
                rewards=episode.rewards.tolist(),
                terminations=(last & episode.terminated).tolist(),
                truncations=(last & (not episode.terminated)).tolist(),
            )
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Written aside and then moved, so that a failure leaves no half dataset.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as aside:
        # Its warnings ask for an author, a link and so on.
        with environment_variables({"MINARI_DATASETS_PATH": aside}), warnings.catch_warnings(action="ignore"):
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                env=env_id,
                observation_space=to_gymnasium(dataset.spec.observation),
                action_space=to_gymnasium(dataset.spec.action),
                description=dataset.name,
                jpeg_encoding=False,
            )
        os.rename(Path(aside) / dataset_id, folder)
