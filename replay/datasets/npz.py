"""Datasets as `.npz` files of plain arrays, one row per step. docs/datasets.md gives the format."""

import dataclasses
import json
import os
import shlex
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...environments.specs.conversion import keep_parts
from ...environments.specs.spaces import MASK, Nest, Space, describe, flatten, map_spaces, paths_of
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ..items import concatenate, select
from .episodes import Dataset, Episode
from .masks import spec_with_masks, takes_masks
from .npz_arrays import Arrays, open_arrays
from .npz_ends import Ends, read_ends

FORMAT_VERSION = 1
_FLAGS = ("terminations", "truncations")
_MASKS = "action_masks"
_REWARD = Space.of("Box", (), np.float32)
_ROWS_AT_ONCE = 1024  # comparing makes float copies, which for a whole file of images would not fit


def write_npz(path: Path, dataset: Dataset) -> None:
    spec, episodes = dataset.spec, dataset.episodes
    ends = np.cumsum([len(episode.rewards) for episode in episodes]) - 1
    arrays: dict[str, Any] = {name: np.zeros(ends[-1] + 1, bool) for name in _FLAGS}
    arrays["terminations"][ends] = [episode.terminated for episode in episodes]
    arrays["truncations"][ends] = [not episode.terminated for episode in episodes]
    arrays["rewards"] = np.concatenate([episode.rewards for episode in episodes])
    for spaces, names, parts in (
        (spec.observation, _observation_names(spec), [select(each.observations, slice(-1)) for each in episodes]),
        (
            spec.observation,
            _observation_names(spec, "next_"),
            [select(each.observations, slice(1, None)) for each in episodes],
        ),
        (spec.action, paths_of(spec.action, "actions"), [episode.actions for episode in episodes]),
    ):
        arrays |= dict(zip(flatten(spaces, names), flatten(spaces, concatenate(parts)), strict=True))
    stored_spec = json.dumps(spec.declared().to_json())
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez_compressed(file, format_version=FORMAT_VERSION, spec=stored_spec, **arrays)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_npz(
    path: Path, spec: EnvironmentSpec | None, keys: tuple[str, ...], masks: bool, for_cloning: bool = False
) -> Dataset:
    """The spaces are those stored in the file, else `spec`, else what the arrays suggest.

    With `for_cloning`, only observations and actions are required.
    """
    with open_arrays(path) as arrays:
        if stored := _stored_spec(arrays):
            spec = dataclasses.replace(stored, observation=keep_parts(stored.observation, keys, f"dataset {path}"))
        ends = read_ends(arrays, for_cloning)
        spec = spec or _inferred_spec(arrays, keys)
        _check_no_part_is_left(arrays, spec.action, "actions")
        if not keys:
            _check_no_part_is_left(arrays, spec.observation, "observations")
        if masks and takes_masks(spec) and arrays.has(_MASKS):
            spec = spec_with_masks(spec, jax.tree.map(arrays.numbers, _names_under(arrays, _MASKS)), str(path))
        needs_rewards = arrays.has("rewards") or not for_cloning
        rewards = _gather(arrays, _REWARD, "rewards", ends) if needs_rewards else np.zeros(ends.steps, np.float32)
        actions = _gather(arrays, spec.action, paths_of(spec.action, "actions"), ends)
        if arrays.has("next_observations"):
            observations, ends = _observations_from_pairs(arrays, spec, ends)
        else:
            observations = _observations_from_rows(arrays, spec, ends, for_cloning)
    episodes = []
    for seen, rows, terminated in zip(observations, ends.slices(), ends.terminated, strict=True):
        if steps := len(flatten(spec.observation, seen)[0]) - 1:
            taken = slice(rows.start, rows.start + steps)
            episodes.append(Episode(seen, select(actions, taken), rewards[taken], terminated))
    return Dataset(str(path), spec, episodes)


def _stored_spec(arrays: Arrays) -> EnvironmentSpec | None:
    if arrays.has("format_version") and (version := arrays.read("format_version").tolist()) != FORMAT_VERSION:
        raise TroupeError(
            f"dataset {arrays.path} has format {version}, and this Troupe reads {FORMAT_VERSION}. Upgrade it."
        )
    try:
        return EnvironmentSpec.from_json(json.loads(str(arrays.read("spec")))) if arrays.has("spec") else None
    except (ValueError, KeyError, TypeError) as error:
        raise TroupeError(f"dataset {arrays.path}: spec does not describe spaces ({error!r}).") from None


def _observation_names(spec: EnvironmentSpec, prefix: str = "") -> Nest:
    """The name of the array for each space of the observation, and of a mask that is added to it."""
    own = paths_of(spec.declared().observation, f"{prefix}observations")
    return spec.with_mask(own, paths_of(spec.observation[MASK], prefix + _MASKS)) if spec.adds_mask else own


def _check_no_part_is_left(arrays: Arrays, spaces: Nest, name: str) -> None:
    """A named part of an observation may go unread. One part more of a tuple may have shifted the others."""
    if isinstance(spaces, Space):
        return
    parts = spaces if isinstance(spaces, dict) else {str(place): part for place, part in enumerate(spaces)}
    left = sorted(arrays.parts(name) - parts.keys())
    if left and (isinstance(spaces, tuple) or name.startswith("actions")):
        raise TroupeError(
            f"dataset {arrays.path} has {arrays.stored_name(name)}/{left[0]}, but {describe(spaces)} has no such part. "
            "Use the environment that the data came from, or remove the array."
        )
    for key, part in parts.items():
        _check_no_part_is_left(arrays, part, f"{name}/{key}")


def _gather(arrays: Arrays, spaces: Nest, names: Nest, ends: Ends, spare_rows: int = 0) -> Nest:
    """The arrays of `spaces`, each with a row for every step, or with `spare_rows` more."""

    def column(space: Space, name: str) -> np.ndarray:
        values = arrays.numbers(name)
        if len(values) not in (ends.steps, ends.steps + spare_rows):
            raise TroupeError(
                f"dataset {arrays.path}, episode {ends.episode_of(len(values))}: {arrays.stored_name(name)} has "
                f"{len(values)} rows in all, but the flags that end episodes have {ends.steps}."
            )
        is_one_number = space.size == 1 and values.size == len(values)
        return values.reshape(-1, *space.shape) if is_one_number else values

    return map_spaces(column, spaces, names)


def _observations_from_pairs(arrays: Arrays, spec: EnvironmentSpec, ends: Ends) -> tuple[list[Nest], Ends]:
    """Each episode's observations. Without truncations, an episode also ends wherever the rows do not join."""
    spaces = spec.observation
    now, following = (_gather(arrays, spaces, _observation_names(spec, prefix), ends) for prefix in ("", "next_"))
    names = flatten(spaces, _observation_names(spec))
    for name, before, after in zip(names, flatten(spaces, now), flatten(spaces, following), strict=True):
        breaks = _breaks(arrays, name, before, after, ends)
        if len(breaks) and ends.has_truncations:
            raise TroupeError(
                f"dataset {arrays.path}, episode {ends.episode_of(breaks[0])}: next_{name} at step "
                f"{ends.step_of(breaks[0])} is not the following row of {name}. "
                "Keep rows in order, and set truncations wherever an episode breaks off."
            )
        ends = ends.truncated_at(breaks)
    if not ends.has_truncations and ends.terminated.count(False) > max(ends.steps / 2, 1):
        arrays.warn("most rows do not follow the row before, so each is taken as an episode of one step.")
    last_rows = [slice(rows.stop - 1, rows.stop) for rows in ends.slices()]
    pairs = zip(ends.slices(), last_rows, strict=True)
    return [concatenate([select(now, rows), select(following, last)]) for rows, last in pairs], ends


def _breaks(arrays: Arrays, name: str, before: np.ndarray, after: np.ndarray, ends: Ends) -> np.ndarray:
    """The rows inside an episode whose next observation is not the next row's observation."""
    if before.shape != after.shape:
        raise TroupeError(
            f"dataset {arrays.path}: {name} has rows of {before.shape[1:]}, next_{name} of {after.shape[1:]}."
        )
    breaks = []
    for start in range(0, ends.steps, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        for label, values in ((name, before[rows]), (f"next_{name}", after[rows])):
            if not np.isfinite(values).all():
                row = rows.start + np.argwhere(~np.isfinite(values))[0][0]
                raise TroupeError(
                    f"dataset {arrays.path}, episode {ends.episode_of(row)}: {label} is NaN or infinite "
                    f"at step {ends.step_of(row)}."
                )
        next_rows = before[rows.start + 1 : rows.stop + 1]
        joins = np.isclose(next_rows, after[rows][: len(next_rows)], rtol=1e-4, atol=1e-6)
        breaks.append(rows.start + np.flatnonzero(~joins.all(axis=tuple(range(1, joins.ndim)))))
    return np.setdiff1d(np.concatenate(breaks), ends.last_rows)


def _observations_from_rows(arrays: Arrays, spec: EnvironmentSpec, ends: Ends, for_cloning: bool) -> list[Nest]:
    """Each episode's observations, from a file without `next_observations`."""
    spaces = spec.observation
    observations = _gather(arrays, spaces, _observation_names(spec), ends, spare_rows=len(ends.terminated))
    if all(len(part) > ends.steps for part in flatten(spaces, observations)):  # each episode has its last one
        return [
            select(observations, slice(rows.start + index, rows.stop + index + 1))
            for index, rows in enumerate(ends.slices())
        ]
    if any(len(part) > ends.steps for part in flatten(spaces, observations)):
        raise TroupeError(f"dataset {arrays.path}: the parts of observations differ in their number of rows.")
    if for_cloning and not ends.has_truncations:  # it reads no next observation, so any can stand in
        return [select(observations, np.r_[rows, rows.stop - 1]) for rows in ends.slices()]
    if not ends.has_truncations:
        raise TroupeError(
            f"dataset {arrays.path} has neither next_observations nor truncations, so nothing shows where a time "
            f"limit cut an episode. Add either; truncations may be all false. If terminals only ends a recording, as "
            f"in OGBench's files, add masks instead: 0 at a termination, and 1 elsewhere. {arrays.listing()}"
        )
    if cut := ends.terminated.count(False):
        arrays.warn(f"without next_observations, the last step of each truncated episode is left out ({cut} in all).")
    # No value is taken from the observation after a termination, so the one before it can stand in.
    return [
        select(observations, np.r_[rows, rows.stop - 1] if terminated else rows)
        for rows, terminated in zip(ends.slices(), ends.terminated, strict=True)
    ]


def _inferred_spec(arrays: Arrays, keys: tuple[str, ...]) -> EnvironmentSpec:
    names = keep_parts(_names_under(arrays, "observations"), keys, f"dataset {arrays.path}")
    spaces, refusals = {}, []
    for name in jax.tree.leaves(names):
        try:
            spaces[name] = _infer_space(arrays, name)
        except TroupeError as error:
            refusals.append(error)
    if refusals and spaces:
        usable = shlex.join(name.partition("/")[2] for name in spaces)
        raise TroupeError(f"{refusals[0]} To train on the rest, name the parts to keep: --observation-keys {usable}")
    if refusals:
        raise refusals[0]
    actions = jax.tree.map(lambda name: _infer_space(arrays, name), _names_under(arrays, "actions"))
    return EnvironmentSpec(jax.tree.map(spaces.get, names), actions)


def _names_under(arrays: Arrays, name: str) -> Nest:
    parts = arrays.parts(name)
    if parts == set(map(str, range(len(parts)))) and parts:
        return tuple(_names_under(arrays, f"{name}/{index}") for index in range(len(parts)))
    return {part: _names_under(arrays, f"{name}/{part}") for part in sorted(parts)} or name


def _infer_space(arrays: Arrays, name: str) -> Space:
    values = arrays.numbers(name)
    if name.startswith("observations"):
        return Space.of("Box", values.shape[1:], values.dtype, *((0, 255) if values.dtype == np.uint8 else ()))
    if not len(values):
        raise TroupeError(f"dataset {arrays.path}: {name} is empty.")
    has_columns = not arrays.has("rewards") or arrays.numbers("rewards").shape[1:] == (1,)
    if values.dtype.kind != "f" and values.shape[1:] == (1,) and has_columns:
        values = values[:, 0]  # this file keeps single numbers as columns
    shape = values.shape[1:]
    kind = "Box" if values.dtype.kind == "f" else "MultiDiscrete" if shape else "Discrete"
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    has_masks = arrays.has(_MASKS) or MASK in arrays.parts("observations")  # whose entries count actions from 0
    low = finite.min(axis=0, initial=0) if has_masks and kind != "Box" else finite.min(axis=0)
    return Space.of(kind, shape, values.dtype, low, finite.max(axis=0))
