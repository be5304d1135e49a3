"""Datasets in Minari's format, by id or by folder."""

import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from ...environments.conversion import make_spec, to_gymnasium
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


def read_minari(name: str) -> Dataset:
    minari, folder = _minari(), minari_folder(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        hint = suggestion(name, minari.list_local_datasets()) or " `minari download ID` fetches a published one."
        raise TroupeError(f"dataset {name} does not exist: {folder} holds no Minari metadata.json.{hint}")
    episodes: list[Episode] = []
    try:
        source = minari.MinariDataset(folder)
        for episode in source.iterate_episodes():
            if not len(episode.terminations) == len(episode.truncations) == len(episode.rewards):
                raise TroupeError(
                    f"dataset {name}, episode {len(episodes)}: rewards, terminations and truncations differ in length."
                )
            terminated = bool(np.any(episode.terminations[-1:]))
            episodes.append(Episode(episode.observations, episode.actions, episode.rewards, terminated))
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise TroupeError(f"dataset {name}, episode {len(episodes)}: cut short or damaged ({error}).") from None
    return Dataset(name, make_spec(source.observation_space, source.action_space, f"dataset {name}"), episodes)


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
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as aside, _datasets_in(aside):
        with warnings.catch_warnings(action="ignore"):  # it asks for an author, a link and so on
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


@contextlib.contextmanager
def _datasets_in(folder: str) -> Iterator[None]:
    before = os.environ.get("MINARI_DATASETS_PATH")
    os.environ["MINARI_DATASETS_PATH"] = folder
    try:
        yield
    finally:
        del os.environ["MINARI_DATASETS_PATH"]
        if before is not None:
            os.environ["MINARI_DATASETS_PATH"] = before
