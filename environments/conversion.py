"""Specs from gymnasium's spaces and dm_env's specs, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from dm_env import specs
from gymnasium import spaces

from ..runtime.errors import TroupeError
from .spaces import MASK, EnvironmentSpec, Nest, Space, by_path


def make_spec(observation: Any, action: Any, name: str) -> EnvironmentSpec:
    spec = EnvironmentSpec(_convert(observation, "observation", name), _convert(action, "action", name))
    for path, space in by_path(spec.action, "action").items():
        if space.is_continuous and space.dtype.kind != "f":
            raise TroupeError(f"{name}: {path} is {space}. Use Discrete or MultiDiscrete for whole numbers.")
    if spec.has_mask:
        mask = spec.observation[MASK]
        if not isinstance(mask, Space) or mask.shape != (spec.num_actions,):
            raise TroupeError(f"{name}: observation/{MASK} must have one entry for each of {spec.action}.")
        spec.observation[MASK] = Space.of("MultiBinary", mask.shape, mask.dtype, 0, 1)
    return spec


def _convert(space: Any, path: str, name: str) -> Nest:
    if isinstance(space, Mapping | spaces.Dict) and len(space) and all(isinstance(key, str) for key in space):
        return {key: _convert(space[key], f"{path}/{key}", name) for key in sorted(space)}
    if isinstance(space, tuple | list | spaces.Tuple) and len(space):
        return tuple(_convert(part, f"{path}/{index}", name) for index, part in enumerate(space))
    leaf = _convert_leaf(space, is_action=path.startswith("action"))
    if leaf is None or not leaf.size:
        raise TroupeError(
            f"{name}: {path} is {space}, which Troupe does not support. Use Box, Discrete, MultiDiscrete or "
            "MultiBinary, alone or in a non-empty Dict (with text keys) or Tuple."
        )
    return leaf


def _convert_leaf(space: Any, is_action: bool) -> Space | None:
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
