"""The instances inside gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`, and what those two lose of their steps."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ...runtime.closing import release
from ...runtime.errors import TroupeError
from ..specs.observations import pick_parts
from ..specs.spaces import MASK, Nest, Space, by_path, flatten


@contextlib.contextmanager
def one_instance(batch: SyncVectorEnv | AsyncVectorEnv) -> Iterator[Any]:
    """To look at. Those of an `AsyncVectorEnv` are in other processes, so one more is made, as gymnasium does."""
    if isinstance(batch, SyncVectorEnv):
        yield batch.envs[0]
        return
    spare = batch.env_fns[0]()
    try:
        yield spare
    finally:
        release(spare)


@contextlib.contextmanager
def guarding(env: Any, spaces: Nest, name: str, adds_mask: bool) -> Iterator[None]:
    """Meanwhile an instance's steps survive its `SyncVectorEnv`.

    That casts observations without a check, and in the same step resets the instance while it still holds the last
    observation. With `adds_mask`, a time limit's `action_masks()` is read before that reset.
    """
    own = {method: vars(env)[method] for method in ("reset", "step") if method in vars(env)}
    plain_reset, plain_step, has_narrow_parts = env.reset, env.step, _has_narrow_parts(spaces)

    def checked(observation: Any) -> Any:
        for path, space, value in _narrow_parts(spaces, observation) if has_narrow_parts else ():
            if value.dtype != space.dtype and (value.astype(space.dtype) != value).any():
                raise TroupeError(
                    f"{name}: {path} has {value.dtype} values from {value.min():g} to {value.max():g}, which "
                    f"{space.dtype} cannot hold, but its space is {space}."
                )
        return observation

    def reset(**arguments: Any) -> tuple[Any, Any]:
        observation, info = plain_reset(**arguments)
        return checked(observation), info

    def step(action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = plain_step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
            if adds_mask and not terminated and MASK not in info:
                info = {**info, MASK: copy.deepcopy(env.get_wrapper_attr("action_masks")())}
        return checked(observation), reward, terminated, truncated, info

    env.reset, env.step = reset, step  # not a wrapper, which would hide the instance's attributes from its owner
    try:
        yield
    finally:
        del env.reset, env.step
        vars(env).update(own)


def check_types(spare: Any, spaces: Nest, name: str) -> None:
    """An `AsyncVectorEnv` casts observations before Troupe sees them, so their type must be safe to cast."""
    for path, space, value in _narrow_parts(spaces, spare.reset(seed=0)[0]) if _has_narrow_parts(spaces) else ():
        if not np.can_cast(value.dtype, space.dtype):
            raise TroupeError(
                f"{name}: {path} has {value.dtype} values, but its space is {space}, and AsyncVectorEnv would wrap "
                f"those that do not fit. Return {space.dtype}, or declare the space as {value.dtype}."
            )


def _is_narrow(space: Space) -> bool:
    return space.is_continuous and space.dtype.kind in "iu" and space.dtype.itemsize < 4


def _has_narrow_parts(spaces: Nest) -> bool:
    return any(map(_is_narrow, flatten(spaces, spaces)))


def _narrow_parts(spaces: Nest, observation: Any) -> Iterator[tuple[str, Space, np.ndarray]]:
    values = flatten(spaces, pick_parts(spaces, observation))
    for (path, space), value in zip(by_path(spaces, "observation").items(), values, strict=True):
        if _is_narrow(space):
            yield path, space, np.asarray(value)
