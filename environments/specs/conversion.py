"""Specs from gymnasium's spaces and dm_env's specs, and back."""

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
from .spaces import MASK, Nest, Space, by_path, has_choices, map_spaces, without_huge_bounds
from .spec import EnvironmentSpec


def make_spec(observation: Any, action: Any, name: str, reading: Reading | None = None) -> EnvironmentSpec:
    """The spec that the spaces declare. `Reading.settle` adds what only a first observation shows."""
    reading = reading or Reading()
    kept = keep_parts(observation, reading.keys, name)
    if unusable := _unusable(kept, "observation"):
        raise _refusal(name, *next(iter(unusable.items())), _keys_advice(observation))
    if unusable := _unusable(action, "action"):
        raise _refusal(name, *next(iter(unusable.items())))
    actions = map_spaces(without_huge_bounds, _convert(action, is_action=True))
    seen = _convert(kept, is_action=False)
    # Isaac Lab gives these names to what the robot senses, and to what only the simulator knows.
    critic_keys = ("critic",) if isinstance(seen, dict) and {"policy", "critic"} <= seen.keys() else ()
    spec = EnvironmentSpec(seen, actions, "observed" if reading.masks else "ignored", critic_keys=critic_keys)
    for path, space in by_path(spec.action, "action").items():
        if space.is_continuous and space.dtype.kind != "f":
            raise TroupeError(f"{name}: {path} is {space}. Use Discrete or MultiDiscrete for whole numbers.")
    if spec.has_mask:
        what = f"{name}: observation/{MASK}"
        spec.observation[MASK] = checked_mask(spec.action, spaces_of_mask(spec.observation[MASK]), what)
        check_mask_order(action, spec.observation[MASK], what)
    return spec


def check_mask_order(action: Any, mask: Nest, what: str) -> None:
    """One flat mask for a Dict is read in the order of the sorted keys, which may not be the order meant."""
    parts = _parts(action) or {}
    if isinstance(mask, dict):
        for key in mask:
            check_mask_order(parts[key], mask[key], what)
    elif isinstance(action, Mapping | spaces.Dict):
        keys = [key for key, part in parts.items() if has_choices(_convert(part, is_action=True))]
        if keys != sorted(keys):
            raise TroupeError(
                f"{what} is flat, and could mean the order {', '.join(keys)} or {', '.join(sorted(keys))}. "
                f"Give a dict with a mask for each key. {IGNORE_MASKS}"
            )


def keep_parts(observation: Any, keys: Sequence[str], name: str, path: str = "observation") -> Any:
    """Spaces with only the parts that `keys`, such as `arm/angle`, name. An action mask is always kept."""
    if not keys or "" in keys:
        return observation
    parts = _parts(observation)
    if parts is None:
        raise TroupeError(f"observation_keys: {name}'s {path} is {observation}, which has no parts to choose from.")
    inside: dict[str, list[str]] = {MASK: [""]} if MASK in parts and path == "observation" else {}
    for key in keys:
        first, _, rest = (key, "", "") if key in parts else key.partition("/")
        if first not in parts:
            raise TroupeError(f"observation_keys: {name}'s {path} has no part '{first}'.{suggestion(first, parts)}")
        inside.setdefault(first, []).append(rest)
    return {key: keep_parts(parts[key], inside[key], name, f"{path}/{key}") for key in sorted(inside)}


def _parts(space: Any) -> dict[str, Any] | None:
    if isinstance(space, Mapping | spaces.Dict) and len(space) and all(isinstance(key, str) for key in space):
        return {key: space[key] for key in space}
    if isinstance(space, tuple | list | spaces.Tuple) and len(space):
        return {str(index): part for index, part in enumerate(space)}
    return None


def _convert(space: Any, is_action: bool) -> Nest:
    if (parts := _parts(space)) is None:
        return _convert_leaf(space, is_action)
    if isinstance(space, Mapping | spaces.Dict):
        return {key: _convert(parts[key], is_action) for key in sorted(parts)}
    return tuple(_convert(part, is_action) for part in parts.values())


def _unusable(space: Any, path: str) -> dict[str, Any]:
    if (parts := _parts(space)) is None:
        leaf = _convert_leaf(space, is_action=False)
        return {} if leaf is not None and leaf.size else {path: space}
    return {inner: leaf for key, part in parts.items() for inner, leaf in _unusable(part, f"{path}/{key}").items()}


def _usable_keys(space: Any, prefix: str = "") -> list[str]:
    keys = []
    for key, part in (_parts(space) or {}).items():
        keys += _usable_keys(part, f"{prefix}{key}/") if _unusable(part, key) else [prefix + key]
    return keys


def _keys_advice(observation: Any) -> str:
    keys = _usable_keys(observation)
    return f" To train on the rest, name the parts to keep: --observation-keys {shlex.join(keys)}" if keys else ""


def _refusal(name: str, path: str, space: Any, advice: str = "") -> TroupeError:
    shown = re.sub(r"<function .*?>", "...", str(space))
    return TroupeError(
        f"{name}: {path} is {shown}, which Troupe does not support. Use Box, Discrete, MultiDiscrete or "
        f"MultiBinary, alone or in a non-empty Dict (with text keys) or Tuple.{advice}"
    )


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
    if isinstance(space, specs.DiscreteArray) or (is_action and space.dtype.kind != "f"):
        kind = "MultiDiscrete" if space.shape else "Discrete"
        return Space.of(kind, space.shape, space.dtype, space.minimum, space.maximum)
    return Space.of("Box", space.shape, space.dtype, space.minimum, space.maximum)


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
