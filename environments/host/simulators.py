"""Simulators in the manner of Isaac Lab, as gymnasium vector environments of NumPy arrays.

One exists once in a process, takes and gives torch tensors, and resets within the step.
"""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ...runtime.closing import release
from ...runtime.errors import TroupeError
from ...runtime.lending import is_batch
from ..suites.registry import takes_keyword
from .isaac_lab import has_finite_horizon, is_isaac_lab, reshape_discrete

_FINAL_KEYS = ("final_obs", "final_observation")


def is_simulator(env: Any) -> bool:
    return isinstance(as_vector_env(env, type(env).__name__), Simulator)


def as_vector_env(env: Any, name: str) -> VectorEnv | None:
    """None unless it has the batched interface. A `VectorEnv` is reset once, if it could be giving tensors."""
    if isinstance(env, Simulator):
        return env
    if not is_batch(env):
        return None
    if not all(takes_keyword(each.reset, "seed") for each in (env, getattr(env, "unwrapped", env))):
        raise TroupeError(
            f"{name}: reset() takes no seed, which a run needs to repeat its episodes. Write it as "
            "`def reset(self, *, seed=None, options=None)`, and seed its random numbers when it gets one."
        )
    if isinstance(env, VectorEnv) and not is_isaac_lab(env):
        may_give_tensors = "torch" in sys.modules and not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if not (may_give_tensors and _first_tensor(env.reset()) is not None):
            return env
    return Simulator(env, name)


class Simulator(VectorEnv):
    """It is taken to reset within the step, unless its metadata has another `autoreset_mode`."""

    def __init__(self, env: Any, name: str) -> None:
        self.env, self._name, self._like = env, name, None
        for attribute in ("num_envs", "single_observation_space", "single_action_space"):
            if (value := _attribute(env, attribute)) is None:
                raise TroupeError(f"{name} steps a batch, so it needs {attribute}.")
            setattr(self, attribute, value)
        declared = _attribute(env, "autoreset_mode") or (_attribute(env, "metadata") or {}).get("autoreset_mode")
        self.metadata = {"autoreset_mode": AutoresetMode(declared or AutoresetMode.SAME_STEP)}
        self.render_mode = _attribute(env, "render_mode")
        self._is_isaac_lab, self._has_finite_horizon = is_isaac_lab(env), has_finite_horizon(env)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, **({"options": self._to_tensors(options)} if options else {}))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TroupeError(f"{self._name}: reset() must return (observations, info).")
        self._like = _first_tensor(result[0])
        return self._observe(result[0]), self._columns(result[1])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._is_isaac_lab:
            actions = reshape_discrete(self.single_action_space, actions, (-1, 1))
        result = self.env.step(self._to_tensors(actions))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise TroupeError(f"{self._name}: step() must return (observations, rewards, terminated, truncated, info).")
        observations, (rewards, terminated, truncated) = self._observe(result[0]), map(_to_arrays, result[1:4])
        if self._has_finite_horizon:
            terminated = np.logical_or(terminated, truncated)
        given = result[4]
        info = self._columns({key: value for key, value in given.items() if key not in _FINAL_KEYS})
        final = next((given[key] for key in _FINAL_KEYS if given.get(key) is not None), None)
        if final is not None and (ended := np.flatnonzero(np.logical_or(terminated, truncated))).size:
            info = {"final_info": dict(info)} | info | {"final_obs": _rows(self._observe(final), ended, self.num_envs)}
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        frames = _to_arrays(self.env.render())
        return frames[None] if np.ndim(frames) == 3 else frames

    def close_extras(self, **_: Any) -> None:
        release(self.env)

    def __del__(self) -> None:
        """Unlike its base class, it leaves the simulator open: that may have been lent."""

    def _observe(self, raw: Any) -> Any:
        arrays = _to_arrays(raw)
        return reshape_discrete(self.single_observation_space, arrays, (-1,)) if self._is_isaac_lab else arrays

    def _to_tensors(self, arrays: Any) -> Any:
        """Copies, since a simulator may scale its actions in place."""
        if (like := self._like) is None:
            return jax.tree.map(np.array, arrays)
        return jax.tree.map(lambda array: sys.modules["torch"].tensor(array, device=like.device), arrays)

    def _columns(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """What has a row for each environment. Each of the others would cost a wait for the simulator's device."""
        columns: dict[str, Any] = {}
        for key, value in info.items():
            if isinstance(value, Mapping):
                columns |= {key: inner} if (inner := self._columns(value)) else {}
            elif tuple(getattr(value, "shape", ()))[:1] == (self.num_envs,):
                columns[key] = _to_arrays(value)
        return columns


def _attribute(env: Any, name: str) -> Any:
    """gymnasium's wrappers of one environment, which `gymnasium.make` puts around a simulator, hide it."""
    return env.get_wrapper_attr(name) if _is_wrapped(env, name) else getattr(env, name, None)


def _is_wrapped(env: Any, name: str) -> bool:
    return hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name)


def _is_tensor(value: Any) -> bool:
    """Troupe never imports torch: whoever has made a tensor has."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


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


def _rows(batch: Any, rows: np.ndarray, count: int) -> np.ndarray:
    """In gymnasium's form: an object for each environment."""
    objects = np.full(count, None)
    for row in rows:
        objects[row] = jax.tree.map(lambda leaf, row=row: leaf[row], batch)
    return objects
