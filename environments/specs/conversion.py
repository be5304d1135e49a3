"""Converts gymnasium's spaces and dm_env's specs into an `EnvironmentSpec`, and back into gymnasium's."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dm_env import specs
from gymnasium import spaces

from ...runtime.errors import TroupeError, suggestion
from .masks import spaces_of_mask
from .reading import IGNORE_MASKS, Reading, checked_mask
from .spaces import MASK, Nest, Space, by_path, has_choices, without_huge_bounds
from .spec import EnvironmentSpec

_DICTS, _TUPLES = Mapping | spaces.Dict, tuple | list | spaces.Tuple


def make_spec(observation: Any, action: Any, name: str, reading: Reading | None = None) -> EnvironmentSpec:
    """Returns the spec that the spaces declare. `Reading.spec_for` adds what only a first observation shows."""
    reading = reading or Reading()
    keys, _ = _usable_keys(observation)
    advice = f" To train on the rest, name the parts to keep: --observation-keys {shlex.join(keys)}" if keys else ""
    seen = _convert(keep_parts(observation, reading.keys, name), f"{name}: observation", advice=advice)
    actions = _convert(action, f"{name}: action", is_action=True)
    for path, space in by_path(actions, "action").items():
        if space.is_continuous and space.dtype.kind != "f":
            raise TroupeError(f"{name}: {path} is {space}. Use Discrete or MultiDiscrete for whole numbers.")
    # Isaac Lab gives these names to what the robot senses, and to what only the simulator knows.
    critic_keys = ("critic",) if isinstance(seen, dict) and {"policy", "critic"} <= seen.keys() else ()
    spec = EnvironmentSpec(seen, actions, "observed" if reading.masks else "ignored", critic_keys=critic_keys)
    if spec.has_mask:
        seen[MASK] = checked_mask(actions, spaces_of_mask(seen[MASK]), what := f"{name}: observation/{MASK}")
        check_mask_order(action, seen[MASK], what)
    return spec


def check_mask_order(action: Any, mask: Nest, what: str) -> None:
    """Refuses one flat mask for a Dict whose keys are not sorted, since that has two possible orders."""
    if isinstance(mask, dict):
        for key in mask:
            check_mask_order(action[key], mask[key], what)
    elif isinstance(action, _DICTS):
        keys = [key for key in action if has_choices(_convert(action[key], what, is_action=True))]
        if keys != sorted(keys):
            raise TroupeError(
                f"{what} is flat, and could mean the order {', '.join(keys)} or {', '.join(sorted(keys))}. "
                f"Give a dict with a mask for each key. {IGNORE_MASKS}"
            )


def keep_parts(observation: Any, keys: Sequence[str], name: str, path: str = "observation") -> Any:
    """Returns only the parts of the spaces that `keys`, such as `arm/angle`, name. An action mask is always kept."""
    if not keys or "" in keys:
        return observation
    if not (parts := _parts(observation)):
        raise TroupeError(f"observation_keys: {name}'s {path} is {observation}, which has no parts to choose from.")
    inside: dict[str, list[str]] = {MASK: [""]} if MASK in parts and path == "observation" else {}
    for key in keys:
        first, _, rest = (key, "", "") if key in parts else key.partition("/")
        if first not in parts:
            raise TroupeError(f"observation_keys: {name}'s {path} has no part '{first}'.{suggestion(first, parts)}")
        inside.setdefault(first, []).append(rest)
    return {key: keep_parts(parts[key], inside[key], name, f"{path}/{key}") for key in sorted(inside)}


def _parts(space: Any) -> dict[str, Any]:
    """Returns the parts of a Dict or Tuple by name. Any other space has none."""
    if isinstance(space, _DICTS):
        return {key: space[key] for key in space} if all(isinstance(key, str) for key in space) else {}
    return {str(index): part for index, part in enumerate(space)} if isinstance(space, _TUPLES) else {}


def _convert(space: Any, path: str, is_action: bool = False, advice: str = "") -> Nest:
    if parts := {key: _convert(part, f"{path}/{key}", is_action, advice) for key, part in _parts(space).items()}:
        return dict(sorted(parts.items())) if isinstance(space, _DICTS) else tuple(parts.values())
    if (leaf := _convert_leaf(space, is_action)) is None or not leaf.size:
        raise TroupeError(
            f"{path} is {re.sub(r'<function .*?>', '...', str(space))}, which Troupe does not support. Use Box, "
            f"Discrete, MultiDiscrete or MultiBinary, alone or in a non-empty Dict (with text keys) or Tuple.{advice}"
        )
    return without_huge_bounds(leaf) if is_action else leaf


def _usable_keys(space: Any, prefix: str = "") -> tuple[list[str], bool]:
    """Returns the keys of the largest parts that Troupe supports, and whether those are all of the space."""
    if not (parts := _parts(space)):
        return [], (leaf := _convert_leaf(space, is_action=False)) is not None and leaf.size > 0
    found = {key: _usable_keys(part, f"{prefix}{key}/") for key, part in parts.items()}
    keys = [each for key, (inner, is_whole) in found.items() for each in ([prefix + key] if is_whole else inner)]
    return keys, all(is_whole for _, is_whole in found.values())


def _convert_leaf(space: Any, is_action: bool) -> Space | None:
    if isinstance(space, Space):
        return space
    if isinstance(space, spaces.Box):
        return Space.of("Box", space.shape, space.dtype, space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return Space.of("Discrete", (), space.dtype, space.start, int(space.start) + int(space.n) - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return Space.of("MultiDiscrete", space.shape, space.dtype, space.start, space.start + space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return Space.of("MultiBinary", space.shape, space.dtype, 0, 1)
    if not isinstance(space, specs.Array) or space.dtype.kind not in "biuf":
        return None
    if not isinstance(space, specs.BoundedArray):
        return Space.of("Box", space.shape, space.dtype)
    is_choice = isinstance(space, specs.DiscreteArray) or (is_action and space.dtype.kind != "f")
    kind = ("MultiDiscrete" if space.shape else "Discrete") if is_choice else "Box"
    return Space.of(kind, space.shape, space.dtype, space.minimum, space.maximum)


def to_gymnasium(nest: Nest) -> spaces.Space:
    if isinstance(nest, dict):
        return spaces.Dict({key: to_gymnasium(part) for key, part in nest.items()})
    if isinstance(nest, tuple):
        return spaces.Tuple(map(to_gymnasium, nest))
    if nest.kind == "Discrete":
        return spaces.Discrete(int(nest.categories), start=int(nest.low))
    if nest.kind == "MultiDiscrete":
        return spaces.MultiDiscrete(nest.categories, nest.dtype.type, start=np.array(nest.low))
    if nest.kind == "MultiBinary":
        return spaces.MultiBinary(nest.shape[0] if len(nest.shape) == 1 else nest.shape)
    low, high = nest.low, nest.high
    if nest.dtype.kind in "iu":
        low, high = (np.clip(bound, np.iinfo(nest.dtype).min, np.iinfo(nest.dtype).max) for bound in (low, high))
    return spaces.Box(np.array(low, nest.dtype), np.array(high, nest.dtype), nest.shape, nest.dtype.type)
