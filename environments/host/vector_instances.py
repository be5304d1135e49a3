"""Checks the instances inside gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`, which lose some facts of a step."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ...runtime.errors import TroupeError
from ...runtime.interrupts import release
from ..specs.observations import cannot_hold, pick_parts
from ..specs.spaces import MASK, Nest, Space, by_path, flatten
from .running_statistics import refusing_running_statistics
from .wrappers import ends_at_lost_life, intercepting

_STEPS_OF_A_SPARE = 1025


@contextlib.contextmanager
def one_instance(batch: SyncVectorEnv | AsyncVectorEnv) -> Iterator[Any]:
    """Yields an instance to look at. Those of an `AsyncVectorEnv` are in other processes, so a spare one is made."""
    if isinstance(batch, SyncVectorEnv):
        yield batch.envs[0]
        return
    spare = batch.env_fns[0]()
    try:
        yield spare
    finally:
        release(spare)


def guard_instances(
    batch: SyncVectorEnv, spaces: Nest, name: str, asks_for_masks: bool, guards: contextlib.ExitStack
) -> None:
    """Checks the instances' steps, and keeps them whole, until `guards` is closed.

    The batch casts observations without a check. In the same step, it resets an instance while it still holds the
    last observation, and before `action_masks()` can be asked.
    """
    has_narrow_parts = any(map(_is_narrow, flatten(spaces, spaces)))

    def check_cast(result: Any) -> Any:
        for path, space, value in _narrow_parts(spaces, result[0]) if has_narrow_parts else ():
            if value.dtype != space.dtype and (value.astype(space.dtype) != value).any():
                raise TroupeError(f"{name}: {cannot_hold(path, space, value)}.")
        return result

    def keep_ending(env: gymnasium.Env, step: Any) -> Any:
        observation, reward, terminated, truncated, info = check_cast(step)
        if not (terminated or truncated):
            return step
        if asks_for_masks and not terminated and MASK not in info:
            info = {**info, MASK: copy.deepcopy(env.get_wrapper_attr("action_masks")())}
        return copy.deepcopy(observation), reward, terminated, truncated, info

    _refuse_single_lives(batch.envs[0], name)
    guards.enter_context(refusing_running_statistics(batch.envs[0], name))
    for env in batch.envs:
        guards.enter_context(intercepting(env, "reset", check_cast))
        guards.enter_context(intercepting(env, "step", functools.partial(keep_ending, env)))


def check_async_batch(batch: AsyncVectorEnv, spaces: Nest, name: str, is_users_own: bool) -> None:
    """Checks a spare instance, since no guard can reach those in other processes."""
    if not batch.shared_memory and AutoresetMode(batch.autoreset_mode) == AutoresetMode.NEXT_STEP:
        raise TroupeError(
            f"{name} is an AsyncVectorEnv with shared_memory=False, which in NEXT_STEP mode resets once more after it "
            "was reset, and ignores that step's action. Make it with autoreset_mode=AutoresetMode.DISABLED, or with "
            "shared_memory=True."
        )
    if is_users_own and not _may_normalize(batch):
        return  # the user's own batch may allow no further instance
    with one_instance(batch) as spare, refusing_running_statistics(spare, name) as is_watching:
        _refuse_single_lives(spare, name)
        if not (is_watching or any(map(_is_narrow, flatten(spaces, spaces)))):
            return
        for path, space, value in _narrow_parts(spaces, spare.reset(seed=0)[0]):
            if not np.can_cast(value.dtype, space.dtype):
                raise TroupeError(
                    f"{name}: {path} has {value.dtype} values, but its space is {space}, and AsyncVectorEnv would wrap "
                    f"those that do not fit. Return {space.dtype}, or declare the space as {value.dtype}."
                )
        for _ in range(_STEPS_OF_A_SPARE if is_watching else 0):
            if any(spare.step(spare.action_space.sample())[2:4]):
                spare.reset()


def _may_normalize(batch: AsyncVectorEnv) -> bool:
    """Whether an instance has one of gymnasium's normalising wrappers, or any wrapper that is not gymnasium's."""
    wrappers = batch.call("__str__")[0].split("<")[1:-1]  # as in <TimeLimit<CartPoleEnv instance>>
    normalizes = batch.call("has_wrapper_attr", "update_running_mean")[0]
    return normalizes or not set(wrappers) <= set(gymnasium.wrappers.__all__)


def _refuse_single_lives(env: Any, name: str) -> None:
    if ends_at_lost_life(env):
        raise TroupeError(
            f"{name} ends its games at a lost life, so returns would not be the game's score. Return a single "
            "environment, whose game Troupe plays on; --env-workers steps those in parallel."
        )


def _is_narrow(space: Space) -> bool:
    return space.is_continuous and space.dtype.kind in "iu" and space.dtype.itemsize < 4


def _narrow_parts(spaces: Nest, observation: Any) -> Iterator[tuple[str, Space, np.ndarray]]:
    values = flatten(spaces, pick_parts(spaces, observation))
    for (path, space), value in zip(by_path(spaces, "observation").items(), values, strict=True):
        if _is_narrow(space):
            yield path, space, np.asarray(value)
