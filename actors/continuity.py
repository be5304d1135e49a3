"""Notice when the observations that a user gives an actor do not join up into episodes."""

from collections.abc import Mapping
from typing import Any

import dm_env
import jax
import numpy as np

from ..environments.episodes.endings import EndingCheck
from ..environments.specs.spaces import Nest
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError


class Continuity:
    def __init__(self, spec: EnvironmentSpec, count: int, is_batched: bool) -> None:
        self._observed: Nest = None
        self._is_batched, self._was_restored = is_batched, False
        self._endings = EndingCheck(spec)
        self._ended, self._moved = np.zeros((2, count), bool)  # at the latest step, until the endings are settled
        self._awaits_beginning = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether the steps observed lately may be false, so that nothing should learn from them yet."""
        return self._awaits_beginning or self._endings.doubts > 0

    def note(self, acted_on: Nest, result: dm_env.TimeStep) -> None:
        self._observed, self._was_restored = result.observation, False
        if not self._endings.is_settled and (ended := result.last()).any():
            self._ended, self._moved = ended, self._endings.moved(acted_on, result.observation)
            # A batch may have reset by itself, and a time limit would then bootstrap from the wrong observation.
            self._awaits_beginning = self._is_batched and bool(result.discount[ended & self._moved].any())

    def check(self, observation: Nest, first: np.ndarray) -> np.ndarray:
        """The rows whose episodes did not survive a restore. Any other break is refused."""
        if self._observed is None:
            return np.zeros_like(first)
        broken = ~_same_rows(observation, self._observed) & ~first
        if broken.any() and not self._was_restored:
            where = f" in environment {broken.argmax()}" if self._is_batched else ""
            raise TroupeError(
                f"select_action got another observation{where} than observe last did, though no episode had ended. "
                "Pass the same one, or call end_episodes first if you have reset the environment."
            )
        if self._endings.is_false(self._ended, self._moved, self._observed, observation):
            raise TroupeError(
                "each new episode begins with the observation that ended the one before. Give observe an episode's "
                "last observation, and select_action the one from reset. A gymnasium vector environment needs "
                "AutoresetMode.SAME_STEP, its info passed to observe, and environments that return a new array each "
                "time. If the task truly goes on from there, report no ending, or call end_episodes."
            )
        self._ended, self._awaits_beginning = np.zeros_like(first), False
        return broken

    def state(self) -> dict[str, Any]:
        endings = [self._endings.is_settled, self._endings.doubts, self._awaits_beginning, self._ended, self._moved]
        return {"observed": self._observed, "endings": endings}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._observed, self._was_restored = state["observed"], True
        unchecked = [False, 0, False, *np.zeros((2, len(self._ended)), bool)]  # for a save of release 0.1
        self._endings.is_settled, self._endings.doubts, *latest = state.get("endings", unchecked)
        self._awaits_beginning, self._ended, self._moved = latest


def _same_rows(one: Nest, other: Nest) -> np.ndarray:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return np.logical_and.reduce([(a == b).reshape(len(a), -1).all(axis=1) for a, b in pairs])
