"""Every episode gets a seed, from which a resumed run plays it again, unless seeding costs too much."""

import time
from typing import Any

from gymnasium.utils.seeding import np_random

from .wrappers import is_atari

_SLOW_SECONDS = 0.05
_SLOW_RESETS = 3  # in a row, so that a busy machine does not pass for a slow environment
_COSTLY_RATIO = 5


class Seeding:
    """Resets a gymnasium environment. Seeding ALE reloads the game, and other simulators restart."""

    def __init__(self, env: Any) -> None:
        self._env, self._is_atari = env, is_atari(env)
        self._is_costly = self._is_settled = False
        self._slow: list[float] = []

    def reset(self, seed: int) -> Any:
        if not self._is_settled and len(self._slow) == _SLOW_RESETS:
            began = time.monotonic()
            self._env.reset()
            self._is_costly, self._is_settled = _COSTLY_RATIO * (time.monotonic() - began) < min(self._slow), True
        if self._is_costly:
            if not self._is_atari and hasattr(self._env, "np_random"):
                self._env.np_random = np_random(seed)[0]  # all that gymnasium.Env.reset does with a seed
            return self._env.reset()
        began = time.monotonic()
        result = self._env.reset(seed=seed)
        if self._is_atari:
            self._is_costly = self._is_settled = True
        elif not self._is_settled:
            seconds = time.monotonic() - began
            self._slow = [*self._slow, seconds] if seconds > _SLOW_SECONDS else []
        return result
