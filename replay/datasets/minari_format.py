"""Reads and writes datasets in Minari's format, by id or by folder."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from ...environments.specs.conversion import make_spec, to_gymnasium
from ...environments.specs.observations import pick_parts
from ...environments.specs.reading import IGNORE_MASKS, Reading
from ...environments.specs.spaces import MASK, Nest
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError, import_extra, suggestion
from ...runtime.processes import environment_variables
from ..items import select
from .episodes import Dataset, Episode, spec_with_masks, takes_masks

_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def _minari() -> ModuleType:
    import_extra("h5py", "minari", "a Minari dataset")
    return import_extra("minari", "minari", "a Minari dataset")


def minari_folder(name: str) -> Path:
    """Returns where the dataset with this id or path lies, or would lie."""
    _minari()
    if Path(name).exists() or not _ID.fullmatch(name):
        return Path(name)
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets") / name


def read_minari(name: str, declared: EnvironmentSpec | None, keys: tuple[str, ...], masks: bool) -> Dataset:
    """Reads a dataset with the spaces that it stores, or else with those `declared` by the environment."""
    minari, folder = _minari(), minari_folder(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if (folder / "run.json").is_file():
        raise TroupeError(f"{name} is a run, not a dataset. `troupe record` makes a dataset of its episodes.")
    if not (folder / "metadata.json").is_file():
        hint = suggestion(name, minari.list_local_datasets()) or " `minari download ID` fetches a published one."
        raise TroupeError(f"dataset {name} does not exist: {folder} holds no Minari metadata.json.{hint}")
    stored: list[Any] = []
    try:
        _check_format(name, metadata := json.loads((folder / "metadata.json").read_bytes()))
        with _with_spaces(name, folder.absolute(), metadata, declared) as readable:  # Arrow would take `a:b` for a URI
            source, reading = minari.MinariDataset(readable), Reading(keys, masks=False)
            spec = make_spec(source.observation_space, source.action_space, f"dataset {name}", reading)
            for episode in source.iterate_episodes():
                infos = {key: value for key, value in (episode.infos or {}).items() if key == MASK}
                observations = pick_parts(spec.observation, episode.observations)
                stored.append(dataclasses.replace(episode, observations=observations, infos=infos))
    except (ImportError, gymnasium.error.Error) as error:
        raise TroupeError(f"dataset {name} needs a package that is not installed: {error}") from None
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise TroupeError(f"dataset {name}, episode {len(stored)}: cut short or damaged ({error}).") from None
    if masks and takes_masks(spec) and stored and MASK in stored[0].infos:
        spec = spec_with_masks(spec, _with_tuples(stored[0].infos[MASK]), name)
    whole = Dataset(name, spec, [_episode(each, spec, f"dataset {name}, episode {each.id}") for each in stored])
    parts = [part for pair in zip(whole.episodes, stored, strict=True) for part in _split_at_terminations(*pair)]
    return whole if len(parts) == len(stored) else Dataset(name, spec, parts)


@contextlib.contextmanager
def _with_spaces(name: str, folder: Path, metadata: dict[str, Any], declared: EnvironmentSpec | None) -> Iterator[Path]:
    """Yields a folder whose metadata has both spaces. Without them, Minari would run the entry point named there."""
    lacking = [key for key in ("observation_space", "action_space") if key not in metadata]
    if not lacking:
        yield folder
        return
    if declared is None:
        raise TroupeError(
            f"dataset {name} does not store its {' or '.join(lacking)}, and Troupe runs no code that a dataset names. "
            "Add --env, with the environment that it came from and all parts of its observation."
        )
    serialize = import_extra("minari.serialization", "minari", "a Minari dataset").serialize_space
    spaces = {"observation_space": declared.observation, "action_space": declared.action}
    with tempfile.TemporaryDirectory() as view:
        for entry in folder.iterdir():
            if entry.name != "metadata.json":
                Path(view, entry.name).symlink_to(entry)
        added = {key: serialize(to_gymnasium(spaces[key])) for key in lacking}
        Path(view, "metadata.json").write_text(json.dumps(metadata | added))
        yield Path(view)


def _episode(stored: Any, spec: EnvironmentSpec, where: str) -> Episode:
    if not len(stored.terminations) == len(stored.truncations) == len(stored.rewards):
        raise TroupeError(f"{where}: rewards, terminations and truncations differ in length.")
    if len(cuts := np.flatnonzero(np.logical_and(stored.truncations, np.logical_not(stored.terminations))[:-1])):
        raise TroupeError(
            f"{where}: it is truncated at step {cuts[0]} and goes on, so the observation after that step may be "
            "another episode's. Store each episode by itself, or clear the flag if nothing was reset there."
        )
    observations = stored.observations
    if spec.adds_mask:
        if MASK not in stored.infos:
            raise TroupeError(f"{where}: its infos have no {MASK}, unlike those of the first. {IGNORE_MASKS}")
        observations = spec.with_mask(observations, _with_tuples(stored.infos[MASK]))
    return Episode(observations, stored.actions, stored.rewards, bool(np.any(stored.terminations[-1:])))


def _split_at_terminations(episode: Episode, stored: Any) -> list[Episode]:
    """Splits an episode that goes on after a termination, since no value carries across one."""
    bounds = [0, *(np.flatnonzero(stored.terminations[:-1]) + 1).tolist(), len(episode.rewards)]
    return [
        Episode(
            select(episode.observations, slice(start, stop + 1)),
            select(episode.actions, slice(start, stop)),
            episode.rewards[start:stop],
            bool(stored.terminations[stop - 1]),
        )
        for start, stop in itertools.pairwise(bounds)
    ]


def _with_tuples(info: Any) -> Nest:
    """Restores the tuples in `infos`, which Minari gives back as dicts with keys such as `_index_0` or `0`."""
    if not isinstance(info, dict):
        return np.asarray(info)
    parts = {key.removeprefix("_index_"): _with_tuples(part) for key, part in info.items()}
    places = [*map(str, range(len(parts)))]
    return tuple(parts[place] for place in places) if parts.keys() == set(places) else parts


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
    spec = dataset.spec
    buffers = [
        minari.data_collector.EpisodeBuffer(
            id=index,
            observations=spec.without_mask(episode.observations),
            actions=episode.actions,
            rewards=episode.rewards.tolist(),
            terminations=episode.terminations.tolist(),
            truncations=episode.truncations.tolist(),
            infos={MASK: episode.observations[MASK]} if spec.adds_mask else None,
        )
        for index, episode in enumerate(dataset.episodes)
    ]
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The dataset is written aside and then moved, so that a failure leaves no half dataset.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as aside:
        # Minari's warnings ask for an author, a link and so on.
        with environment_variables({"MINARI_DATASETS_PATH": aside}), warnings.catch_warnings(action="ignore"):
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                env=env_id,
                observation_space=to_gymnasium(spec.declared().observation),
                action_space=to_gymnasium(spec.action),
                description=dataset.name,
                jpeg_encoding=False,
            )
        os.rename(Path(aside) / dataset_id, folder)
