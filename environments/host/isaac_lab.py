"""The ways in which Isaac Lab's environments differ from gymnasium's vector interface."""

from typing import Any

import numpy as np
from gymnasium import spaces


def is_isaac_lab(env: Any) -> bool:
    """Every environment of Isaac Lab has a `cfg` that declares its kind of horizon."""
    return hasattr(_cfg(env), "is_finite_horizon")


def has_finite_horizon(env: Any) -> bool:
    """Whether the time-out is part of the task, so that no value follows it."""
    return is_isaac_lab(env) and bool(_cfg(env).is_finite_horizon)


def reshape_discrete(space: spaces.Space, batch: Any, shape: tuple[int, ...]) -> Any:
    """Gives each `Discrete` part of a batch this shape. Isaac Lab holds it as [N, 1], and gymnasium as [N]."""
    if isinstance(space, spaces.Dict):
        return {key: reshape_discrete(space[key], batch[key], shape) for key in space if key in batch}
    if isinstance(space, spaces.Tuple):
        return tuple(reshape_discrete(part, values, shape) for part, values in zip(space, batch, strict=True))
    return np.reshape(batch, shape) if isinstance(space, spaces.Discrete) else batch


def _cfg(env: Any) -> Any:
    return getattr(getattr(env, "unwrapped", env), "cfg", None)
