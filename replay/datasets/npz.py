"""Reads and writes datasets as `.npz` files of plain arrays, with one row per step.

docs/reference/datasets.md has the format.
"""

import dataclasses
import itertools
import json
import os
import shlex
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...environments.specs.conversion import keep_parts
from ...environments.specs.spaces import MASK, Nest, Space, describe, flatten, map_spaces, paths_of
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError, warn
from ..items import concatenate, select
from .episodes import REWARD, Dataset, Episode, spec_with_masks, takes_masks
from .npz_arrays import Arrays, open_arrays
from .npz_ends import Ends, read_ends

FORMAT_VERSION = 1
DEFAULT_SPEC = "default_spec"  # the spaces for a run without an environment; an environment need not match them
_MASKS = "action_masks"
_ROWS_AT_ONCE = 1024  # Comparing makes float copies, which would not fit for a whole file of images.


def write_npz(path: Path, dataset: Dataset) -> None:
    spec = dataset.spec

    def rows_of(episode: Episode) -> dict[str, Any]:
        before, after = select(episode.observations, slice(-1)), select(episode.observations, slice(1, None))
        names = (_observation_names(spec), _observation_names(spec, "next_"), paths_of(spec.action, "actions"))
        spaces = (spec.observation, spec.observation, spec.action)
        rows = zip(flatten(spaces, names), flatten(spaces, (before, after, episode.actions)), strict=True)
        return dict(rows, rewards=episode.rewards, terminations=episode.terminations, truncations=episode.truncations)

    arrays, stored_spec = concatenate(list(map(rows_of, dataset.episodes))), json.dumps(spec.declared().to_json())
    write_arrays(path, [("spec", stored_spec), *arrays.items()])


def write_arrays(path: Path, arrays: Iterable[tuple[str, Any]]) -> None:
    """Writes a whole file or none. Unlike `numpy.savez`, it needs only one array in memory at a time."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in itertools.chain([("format_version", FORMAT_VERSION)], arrays):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
                del array
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_npz(
    path: Path, spec: EnvironmentSpec | None, keys: tuple[str, ...], masks: bool, for_cloning: bool, needs_rewards: bool
) -> Dataset:
    """Reads a dataset with the spaces that it stores, or else with `spec`, or else with those of its arrays.

    With `for_cloning`, it needs only observations and actions.
    """
    with open_arrays(path) as arrays:
        if stored := _stored_spec(arrays, "spec") or (None if spec else _stored_spec(arrays, DEFAULT_SPEC)):
            spec = dataclasses.replace(stored, observation=keep_parts(stored.observation, keys, f"dataset {path}"))
        steps = len(arrays.numbers(jax.tree.leaves(arrays.names_under("actions"))[0])) if for_cloning else None
        ends = read_ends(arrays, steps)
        spec = spec or _inferred_spec(arrays, keys)
        _check_no_part_is_left(arrays, spec.action, "actions")
        if not keys:
            _check_no_part_is_left(arrays, spec.observation, "observations")
        if masks and takes_masks(spec) and arrays.has(_MASKS):
            spec = spec_with_masks(spec, jax.tree.map(arrays.numbers, arrays.names_under(_MASKS)), str(path))
        has_rewards = arrays.has("rewards") or (needs_rewards and not for_cloning)
        rewards = _gather(arrays, REWARD, "rewards", ends) if has_rewards else np.zeros(len(ends.is_last), np.float32)
        actions = _gather(arrays, spec.action, paths_of(spec.action, "actions"), ends)
        if arrays.has("next_observations"):
            observations, ends = _observations_from_pairs(arrays, spec, ends)
        else:
            observations = _observations_from_rows(arrays, spec, ends, for_cloning)
    episodes = []
    for seen, (start, _, terminated) in zip(observations, ends.episodes(), strict=True):
        if (stop := start + len(jax.tree.leaves(seen)[0]) - 1) > start:
            episodes.append(Episode(seen, select(actions, slice(start, stop)), rewards[start:stop], terminated))
    return Dataset(str(path), spec, episodes)


def _stored_spec(arrays: Arrays, name: str) -> EnvironmentSpec | None:
    if arrays.has("format_version") and (version := arrays.read("format_version").tolist()) != FORMAT_VERSION:
        raise arrays.error(f"it has format {version}, and this Troupe reads {FORMAT_VERSION}. Upgrade it.")
    try:
        return EnvironmentSpec.from_json(json.loads(str(arrays.read(name)))) if arrays.has(name) else None
    except (ValueError, KeyError, TypeError) as error:
        raise arrays.error(f"{name} does not describe spaces ({error!r}).") from None


def _observation_names(spec: EnvironmentSpec, prefix: str = "") -> Nest:
    """Returns the name of the array for each space of the observation, and for a mask that is added to it."""
    own = paths_of(spec.declared().observation, f"{prefix}observations")
    return spec.with_mask(own, paths_of(spec.observation[MASK], prefix + _MASKS)) if spec.adds_mask else own


def _check_no_part_is_left(arrays: Arrays, spaces: Nest, name: str) -> None:
    """Refuses a spare part of an action, or of a tuple, where it may have shifted the others."""
    if isinstance(spaces, Space):
        return
    parts = spaces if isinstance(spaces, dict) else {str(place): part for place, part in enumerate(spaces)}
    left = sorted(arrays.parts(name) - parts.keys())
    if left and (isinstance(spaces, tuple) or name.startswith("actions")):
        raise arrays.error(
            f"it has {arrays.stored_name(name)}/{left[0]}, but {describe(spaces)} has no such part. "
            "Use the environment that the data came from, or remove the array."
        )
    for key, part in parts.items():
        _check_no_part_is_left(arrays, part, f"{name}/{key}")


def _gather(arrays: Arrays, spaces: Nest, names: Nest, ends: Ends, spare_rows: int = 0) -> Nest:
    """Returns the arrays of `spaces`. Each must have a row for every step, or else `spare_rows` more."""

    def column(space: Space, name: str) -> np.ndarray:
        values, steps = arrays.numbers(name), len(ends.is_last)
        if len(values) not in (steps, steps + spare_rows):
            raise TroupeError(
                f"dataset {arrays.path}, episode {ends.episode_of(len(values))}: {arrays.stored_name(name)} has "
                f"{len(values)} rows in all, but the flags that end episodes have {steps}."
            )
        return values.reshape(-1, *space.shape) if space.size == 1 and values.size == len(values) else values

    return map_spaces(column, spaces, names)


def _observations_from_pairs(arrays: Arrays, spec: EnvironmentSpec, ends: Ends) -> tuple[list[Nest], Ends]:
    """Returns each episode's observations. Without truncations, an episode also ends wherever rows do not join."""
    spaces = spec.observation
    now, following = (_gather(arrays, spaces, _observation_names(spec, prefix), ends) for prefix in ("", "next_"))
    parts = (flatten(spaces, each) for each in (_observation_names(spec), now, following))
    for name, before, after in zip(*parts, strict=True):
        if before.shape != after.shape:
            raise arrays.error(f"{name} has rows of {before.shape[1:]}, next_{name} of {after.shape[1:]}.")
        breaks = np.append(_differs(before[1:], after[:-1]), False) & ~ends.is_last
        if breaks.any() and ends.has_truncations:
            episode = ends.episode_of(row := int(breaks.argmax()))
            raise TroupeError(
                f"dataset {arrays.path}, episode {episode}: next_{name} at step {row - ends.episodes()[episode][0]} is "
                f"not the following row of {name}. Keep rows in order, and set truncations where an episode breaks off."
            )
        ends = ends._replace(is_last=ends.is_last | breaks)
    if not ends.has_truncations and (ends.is_last & ~ends.terminations).sum() > max(len(ends.is_last) / 2, 1):
        warn(f"dataset {arrays.path}: most rows do not follow the row before, so each is an episode of one step.")
    stretches = ((slice(start, stop), [stop - 1]) for start, stop, _ in ends.episodes())
    return [concatenate([select(now, rows), select(following, last)]) for rows, last in stretches], ends


def _differs(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns which rows differ by more than rounding. Values of `rows` that are not finite are left to `Dataset`."""
    differs = np.zeros(len(rows), bool)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        is_far = ~np.isclose(rows[part], others[part], rtol=1e-4, atol=1e-6) & np.isfinite(rows[part])
        differs[part] = is_far.any(axis=tuple(range(1, rows.ndim)))
    return differs


def _observations_from_rows(arrays: Arrays, spec: EnvironmentSpec, ends: Ends, for_cloning: bool) -> list[Nest]:
    """Returns each episode's observations, from a file without `next_observations`."""
    episodes = ends.episodes()
    observations = _gather(arrays, spec.observation, _observation_names(spec), ends, spare_rows=len(episodes))
    if len(lengths := set(map(len, jax.tree.leaves(observations)))) > 1:
        raise arrays.error("the parts of observations differ in their number of rows.")
    if lengths != {len(ends.is_last)}:  # Each episode has its last observation.
        return [select(observations, slice(start + n, stop + n + 1)) for n, (start, stop, _) in enumerate(episodes)]
    if not ends.has_truncations and not for_cloning:
        raise arrays.error(
            "it has neither next_observations nor truncations, so nothing shows where a time limit cut an episode. "
            "Add either; truncations may be all false. If terminals only ends a recording, as in OGBench's files, "
            f"add masks instead: 0 at a termination, and 1 elsewhere. {arrays.listing}"
        )
    # No value is taken from the observation after a termination, and none at all in cloning. So the one before it
    # can stand in. A truncated episode has to lose its last step.
    is_whole = [terminated or not ends.has_truncations for _, _, terminated in episodes]
    if cut := is_whole.count(False):
        lost = f"the last step of each truncated episode is left out ({cut} in all)"
        warn(f"dataset {arrays.path}: without next_observations, {lost}.")
    rows = (np.r_[start:stop, stop - 1] for start, stop, _ in episodes)
    return [select(observations, own if whole else own[:-1]) for own, whole in zip(rows, is_whole, strict=True)]


def _inferred_spec(arrays: Arrays, keys: tuple[str, ...]) -> EnvironmentSpec:
    """Returns spaces for a file that stores none: observations have no bounds, and actions the range that occurs."""
    names = keep_parts(arrays.names_under("observations"), keys, f"dataset {arrays.path}")
    spaces, refusals = {}, []
    for name in jax.tree.leaves(names):
        try:
            values = arrays.numbers(name)
            bounds = (0, 255) if values.dtype == np.uint8 else ()
            spaces[name] = Space.of("Box", values.shape[1:], values.dtype, *bounds)
        except TroupeError as error:
            refusals.append(error)
    if refusals:
        usable = shlex.join(name.partition("/")[2] for name in spaces)
        cure = f" To train on the rest, name the parts to keep: --observation-keys {usable}" if usable else ""
        raise TroupeError(f"{refusals[0]}{cure}")
    actions = jax.tree.map(lambda name: _action_space(arrays, name), arrays.names_under("actions"))
    return EnvironmentSpec(jax.tree.map(spaces.get, names), actions)


def _action_space(arrays: Arrays, name: str) -> Space:
    if not len(values := np.nan_to_num(arrays.numbers(name), posinf=0, neginf=0)):
        raise arrays.error(f"{name} is empty.")
    if values.dtype.kind == "f":
        return Space.of("Box", values.shape[1:], values.dtype, values.min(axis=0), values.max(axis=0))
    values = values[:, 0] if values.shape[1:] == (1,) else values
    has_masks = arrays.has(_MASKS) or MASK in arrays.parts("observations")  # A mask counts actions from 0.
    low, kind = values.min(axis=0), "MultiDiscrete" if values.ndim > 1 else "Discrete"
    return Space.of(kind, values.shape[1:], values.dtype, np.minimum(low, 0) if has_masks else low, values.max(axis=0))
