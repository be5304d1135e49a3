"""ALE's own batch of Atari games, which steps on all cores, and gives the frames that instances would."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from ...runtime.extras import import_extra
from .atari import import_ale, is_atari_id
from .registry import find_registered

_ATARI_RULES = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def own_vector_form(name: str, count: int) -> VectorEnv | None:
    """Of an id without arguments."""
    if not is_atari_id(name) or count == 1:
        return None
    import_ale(name)
    spec = find_registered(name)
    return _Atari(spec.kwargs, count) if spec and spec.entry_point == "ale_py.env:AtariEnv" else None


class _Atari(VectorWrapper):
    """ALE's threads. It pads a new stack with black frames, where `make_atari` repeats the first."""

    def __init__(self, registered: dict[str, Any], count: int) -> None:
        make = import_extra("ale_py.vector_env", "atari", registered["game"]).AtariVectorEnv
        rules = {name: value for name, value in registered.items() if name in _ATARI_RULES}
        super().__init__(make(num_envs=count, reward_clipping=False, use_fire_reset=False, **rules))
        self._black_frames = np.zeros(count, int)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        rows = options["reset_mask"] if options else slice(None)
        stacks, info = self.env.reset(seed=seed, options=options)
        self._black_frames[rows] = stacks.shape[1] - 1
        return self._filled(stacks), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        stacks, reward, terminated, truncated, info = self.env.step(actions)
        self._black_frames = np.maximum(self._black_frames - 1, 0)
        return self._filled(stacks), reward, terminated, truncated, info

    def _filled(self, stacks: np.ndarray) -> np.ndarray:
        for row in self._black_frames.nonzero()[0]:
            stacks[row, : self._black_frames[row]] = stacks[row, self._black_frames[row]]
        return stacks
