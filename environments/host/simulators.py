"""Presents a simulator in the manner of Isaac Lab as a gymnasium vector environment of NumPy arrays.

A simulator exists once in a process, may take and give torch tensors, and usually resets within the step.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ...runtime.errors import TroupeError
from ...runtime.imports import deferred
from ...runtime.interrupts import release
from ...runtime.user_instances import is_batch
from ..suites.registry import takes_keyword
from .wrappers import attribute_of, declared

jax = deferred("jax")  # Workers import this file, and start much sooner without JAX.
_FINAL_KEYS = ("final_obs", "final_observation")
_ENDINGS_TO_BE_SURE, _MOSTLY = 32, 0.9


def is_simulator(env: Any) -> bool:
    return isinstance(as_vector_env(env, type(env).__name__), Simulator)


def as_vector_env(env: Any, name: str) -> VectorEnv | None:
    """Returns None unless `env` steps a batch. A `VectorEnv` is reset once, if it could be giving tensors."""
    if isinstance(env, Simulator):
        return env
    if not is_batch(env):
        return None
    if not all(takes_keyword(each.reset, "seed") for each in (env, getattr(env, "unwrapped", env))):
        raise TroupeError(
            f"{name}: reset() takes no seed, which a run needs to repeat its episodes. Write it as "
            "`def reset(self, *, seed=None, options=None)`, and seed its random numbers when it gets one."
        )
    if isinstance(env, VectorEnv) and _isaac_lab_config(env) is None:
        may_give_tensors = "torch" in sys.modules and not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if not (may_give_tensors and _first_tensor(env.reset()) is not None):
            return env
    return Simulator(env, name)


class Simulator(VectorEnv):
    """A simulator is taken to reset within the step, unless its metadata has another `autoreset_mode`."""

    def __init__(self, env: Any, name: str) -> None:
        self.env, self._name, self._like = env, name, None
        for attribute in ("num_envs", "single_observation_space", "single_action_space"):
            if (value := attribute_of(env, attribute)) is None:
                raise TroupeError(f"{name} steps a batch, so it needs {attribute}.")
            setattr(self, attribute, value)
        mode = attribute_of(env, "autoreset_mode") or declared(env, "autoreset_mode")
        self.metadata = {
            "autoreset_mode": AutoresetMode(mode or AutoresetMode.SAME_STEP),
            "slow_seeding": declared(env, "slow_seeding"),
        }
        self.render_mode, self._isaac_lab = attribute_of(env, "render_mode"), _isaac_lab_config(env)
        self._reset_check = None if mode or self._isaac_lab else _ResetCheck(name, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, **({"options": self._to_tensors(options)} if options else {}))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TroupeError(f"{self._name}: reset() must return (observations, info).")
        self._like = _first_tensor(result[0])
        if self._reset_check:
            self._reset_check.ended[:] = False
        return self._observe(result[0]), self._columns(result[1])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._isaac_lab:
            actions = _reshape_discrete(self.single_action_space, actions, (-1, 1))
        result = self.env.step(self._to_tensors(actions))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise TroupeError(f"{self._name}: step() must return (observations, rewards, terminated, truncated, info).")
        observations, (rewards, terminated, truncated) = self._observe(result[0]), map(_to_arrays, result[1:4])
        last, given = np.logical_or(terminated, truncated), result[4]
        if self._isaac_lab and self._isaac_lab.is_finite_horizon:  # the time-out is part of the task
            terminated = last
        info = self._columns({key: value for key, value in given.items() if key not in _FINAL_KEYS})
        final = next((given[key] for key in _FINAL_KEYS if given.get(key) is not None), None)
        if final is not None and last.any():
            self._reset_check = None
            info = {"final_info": dict(info)} | info | {"final_obs": _by_row(self._observe(final), last)}
        if self._reset_check and np.size(rewards) == last.size == self.num_envs:  # other sizes are refused later
            self._reset_check.note(np.ravel(rewards), last.ravel())
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        frames = _to_arrays(self.env.render())
        return frames[None] if np.ndim(frames) == 3 else frames

    def close_extras(self, **_: Any) -> None:
        release(self.env)

    def __del__(self) -> None:
        """Leaves the simulator open, unlike the base class, since it may be the user's own."""

    def _observe(self, raw: Any) -> Any:
        arrays = _to_arrays(raw)
        return _reshape_discrete(self.single_observation_space, arrays, (-1,)) if self._isaac_lab else arrays

    def _to_tensors(self, arrays: Any) -> Any:
        """Returns copies, since a simulator may scale its actions in place."""
        if (like := self._like) is None:
            return jax.tree.map(np.array, arrays)
        return jax.tree.map(lambda array: sys.modules["torch"].tensor(array, device=like.device), arrays)

    def _columns(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what has a row for each environment. Every other value would cost a wait for the device."""
        columns: dict[str, Any] = {}
        for key, value in info.items():
            if isinstance(value, Mapping):
                columns |= {key: inner} if (inner := self._columns(value)) else {}
            elif tuple(getattr(value, "shape", ()))[:1] == (self.num_envs,):
                columns[key] = _to_arrays(value)
        return columns


class _ResetCheck:
    """Refuses a simulator that declares no mode, if it seems to reset a step later or never.

    Its steps after an ending would be false. Nothing that it gives can show that exactly, so this is a statistic.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name, self.ended = name, np.zeros(count, bool)
        self._counts = np.zeros((2, 3), int)  # after an ending, and elsewhere: steps, rewarded steps and endings

    def note(self, reward: np.ndarray, last: np.ndarray) -> None:
        for counts, rows in zip(self._counts, (self.ended, ~self.ended), strict=True):
            counts += rows.sum(), np.count_nonzero(reward[rows]), last[rows].sum()
        self.ended = last.copy()
        (steps, paid, ended), (other_steps, others_paid, others_ended) = self._counts
        if steps >= _ENDINGS_TO_BE_SURE and not (paid or ended) and others_paid > _MOSTLY * other_steps:
            raise self._refusal("no step after an ending has a reward, as if it were spent on the reset", "NEXT_STEP")
        if steps >= _ENDINGS_TO_BE_SURE and ended > _MOSTLY * steps and 2 * others_ended < other_steps:
            raise self._refusal("an episode that has ended ends again at the next step", "DISABLED")

    def _refusal(self, sign: str, mode: str) -> TroupeError:
        return TroupeError(
            f"{self._name} is taken to reset within the step, but {sign}. If so, set metadata['autoreset_mode'] to "
            f"AutoresetMode.{mode}. If it does reset within the step, set that to AutoresetMode.SAME_STEP."
        )


def _isaac_lab_config(env: Any) -> Any:
    """Returns the `cfg` of an environment of Isaac Lab, which declares its kind of horizon. Others give None."""
    config = getattr(getattr(env, "unwrapped", env), "cfg", None)
    return config if hasattr(config, "is_finite_horizon") else None


def _reshape_discrete(space: spaces.Space, batch: Any, shape: tuple[int, ...]) -> Any:
    """Gives each `Discrete` part of a batch this shape. Isaac Lab holds it as [N, 1], and gymnasium as [N]."""
    if isinstance(space, spaces.Dict):
        return {key: _reshape_discrete(space[key], batch[key], shape) for key in space if key in batch}
    if isinstance(space, spaces.Tuple):
        return tuple(_reshape_discrete(part, values, shape) for part, values in zip(space, batch, strict=True))
    return np.reshape(batch, shape) if isinstance(space, spaces.Discrete) else batch


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)  # Troupe never imports torch


def _first_tensor(nest: Any) -> Any:
    return next(filter(_is_tensor, jax.tree.leaves(nest)), None)


def _to_arrays(nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _to_arrays(value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map(_to_arrays, nest))
    if not _is_tensor(nest):
        return nest
    return (nest.float() if nest.dtype == sys.modules["torch"].bfloat16 else nest).numpy(force=True)  # NumPy has none


def _by_row(batch: Any, last: np.ndarray) -> np.ndarray:
    """Returns last observations in gymnasium's form: an object for each environment whose episode ended."""
    objects = np.full(last.size, None)
    for row in np.flatnonzero(last):
        objects[row] = jax.tree.map(lambda leaf, row=row: leaf[row], batch)
    return objects
