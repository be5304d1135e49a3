"""Datasets as `.npz` files of plain arrays, one row per step. docs/datasets.md gives the format."""

import functools
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ...environments.spaces import EnvironmentSpec, Nest, Space, by_path, flatten, map_spaces, paths_of
from ...runtime.errors import TroupeError, nearest
from ..items import concatenate, select
from .episodes import Dataset, Episode

FORMAT_VERSION = 1
_FLAGS = ("terminations", "truncations")


def write_npz(path: Path, dataset: Dataset) -> None:
    spec, episodes = dataset.spec, dataset.episodes
    ends = np.cumsum([len(episode.rewards) for episode in episodes]) - 1
    arrays: dict[str, Any] = {name: np.zeros(ends[-1] + 1, bool) for name in _FLAGS}
    arrays["terminations"][ends] = [episode.terminated for episode in episodes]
    arrays["truncations"][ends] = [not episode.terminated for episode in episodes]
    arrays["rewards"] = np.concatenate([episode.rewards for episode in episodes])
    for name, spaces, parts in (
        ("observations", spec.observation, [select(episode.observations, slice(-1)) for episode in episodes]),
        ("next_observations", spec.observation, [select(each.observations, slice(1, None)) for each in episodes]),
        ("actions", spec.action, [episode.actions for episode in episodes]),
    ):
        arrays |= dict(zip(by_path(spaces, name), flatten(spaces, concatenate(parts)), strict=True))
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez_compressed(file, format_version=FORMAT_VERSION, spec=json.dumps(spec.to_json()), **arrays)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_npz(path: Path, spec: EnvironmentSpec | None) -> Dataset:
    """The spaces are those stored in the file, else `spec`, else what the arrays suggest."""
    arrays = _read_arrays(path)
    version = arrays.pop("format_version", np.array(FORMAT_VERSION))
    if version.tolist() != FORMAT_VERSION:
        raise TroupeError(f"dataset {path} has format {version}, and this Troupe reads {FORMAT_VERSION}. Upgrade it.")
    if "spec" in arrays:
        try:
            spec = EnvironmentSpec.from_json(json.loads(str(arrays.pop("spec"))))
        except (ValueError, KeyError, TypeError) as error:
            raise TroupeError(f"dataset {path}: spec does not describe spaces ({error!r}).") from None
    ends = _episode_ends(path, arrays)
    spec = spec or EnvironmentSpec(*(_infer_spaces(path, arrays, name, ends) for name in ("observations", "actions")))

    def gather(spaces: Nest, name: str) -> Nest:
        return map_spaces(lambda _, key: _column(path, arrays, key, ends), spaces, paths_of(spaces, name))

    observations, actions = gather(spec.observation, "observations"), gather(spec.action, "actions")
    next_observations, episodes = gather(spec.observation, "next_observations"), []
    for index, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
        joined = map_spaces(
            functools.partial(_join, where=f"dataset {path}, episode {index}"),
            spec.observation,
            paths_of(spec.observation, "observations"),
            *select((observations, next_observations), slice(start, end)),
        )
        rest = select((actions, arrays["rewards"]), slice(start, end))
        episodes.append(Episode(joined, rest[0], rest[1], bool(arrays["terminations"][end - 1])))
    return Dataset(str(path), spec, episodes)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    arrays, name = {}, None
    try:
        if not path.stat().st_size:
            raise TroupeError(f"dataset {path} is empty.")
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
            for name in file.files:
                arrays[name] = np.asarray(file[name])
    except FileNotFoundError:
        raise TroupeError(f"dataset {path} does not exist.") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise TroupeError(f"dataset {path}: {name} is ragged or holds objects. Store plain arrays.") from None
        where = f" at {name}" if name else ""
        raise TroupeError(f"dataset {path} is cut short, damaged or no .npz file{where} ({error}).") from None
    return arrays


def _column(path: Path, arrays: dict[str, np.ndarray], name: str, ends: list[int] | None = None) -> np.ndarray:
    if name not in arrays:
        found = nearest(name, arrays.keys() - {"observations", "next_observations", *_FLAGS})
        raise TroupeError(f"dataset {path} has no array '{name}'." + (f" Is it '{found}'?" if found else ""))
    values = arrays[name]
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise TroupeError(f"dataset {path}: {name} must be numbers with a row per step, not {values.dtype}.")
    if ends and len(values) != ends[-1]:
        episode = min(np.searchsorted(ends, len(values), side="right"), len(ends) - 1)
        raise TroupeError(
            f"dataset {path}, episode {episode}: {name} has {len(values)} rows in all, but terminations has {ends[-1]}."
        )
    return values


def _episode_ends(path: Path, arrays: dict[str, np.ndarray]) -> list[int]:
    terminations, truncations = (_column(path, arrays, name) for name in _FLAGS)
    for name in _FLAGS:
        if arrays[name].shape != (len(terminations),) or not np.isin(arrays[name], (0, 1)).all():
            raise TroupeError(f"dataset {path}: {name} must be true or false for each of {len(terminations)} steps.")
    if not len(terminations):
        raise TroupeError(f"dataset {path} is empty: it has no steps.")
    ends = (np.flatnonzero(terminations + truncations) + 1).tolist()
    if ends[-1:] != [len(terminations)]:
        raise TroupeError(
            f"dataset {path}, episode {len(ends)}: cut short, since its last step is set in neither "
            "terminations nor truncations."
        )
    _column(path, arrays, "rewards", ends)
    return ends


def _join(_: Space, name: str, observations: np.ndarray, following: np.ndarray, where: str) -> np.ndarray:
    if observations.shape != following.shape:
        raise TroupeError(
            f"{where}: {name} has rows of {observations.shape[1:]}, next_{name} of {following.shape[1:]}."
        )
    for label, values in ((name, observations), (f"next_{name}", following)):
        if not np.isfinite(values).all():
            raise TroupeError(f"{where}: {label} is NaN or infinite at step {np.argwhere(~np.isfinite(values))[0][0]}.")
    if len(differing := np.argwhere(~np.isclose(observations[1:], following[:-1], rtol=1e-4, atol=1e-6))):
        raise TroupeError(
            f"{where}: next_{name} at step {differing[0][0]} is not the following row of {name}. "
            "Keep rows in order, and set truncations wherever an episode breaks off."
        )
    return np.concatenate([observations, following[-1:]])


def _infer_spaces(path: Path, arrays: dict[str, np.ndarray], name: str, ends: list[int]) -> Nest:
    parts = {key[len(name) + 1 :].partition("/")[0] for key in arrays if key.startswith(f"{name}/")}
    if parts == set(map(str, range(len(parts)))) and parts:
        return tuple(_infer_spaces(path, arrays, f"{name}/{index}", ends) for index in range(len(parts)))
    if parts:
        return {part: _infer_spaces(path, arrays, f"{name}/{part}", ends) for part in sorted(parts)}
    values = _column(path, arrays, name, ends)
    shape = values.shape[1:]
    if name.startswith("observations"):
        return Space.of("Box", shape, values.dtype, *((0, 255) if values.dtype == np.uint8 else ()))
    kind = "Box" if values.dtype.kind == "f" else "MultiDiscrete" if shape else "Discrete"
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    low = finite.min(axis=0) if kind == "Box" else finite.min(axis=0, initial=0)
    return Space.of(kind, shape, values.dtype, low, finite.max(axis=0))
