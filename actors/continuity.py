"""Notice when the observations that a user gives an actor do not join up into episodes."""

import jax
import numpy as np

from ..environments.spaces import Nest
from ..runtime.errors import TroupeError, warn

_ENDINGS_UNTIL_A_WARNING = 16


class Continuity:
    def __init__(self, is_batched: bool) -> None:
        self.observed: Nest = None
        self._is_batched, self._was_restored = is_batched, False
        self._acted_on: Nest = None
        self._endings_without_reset = 0

    def note(self, acted_on: Nest, observed: Nest) -> None:
        self._acted_on, self.observed, self._was_restored = acted_on, observed, False

    def restore(self, observed: Nest) -> None:
        self._acted_on, self.observed, self._was_restored = None, observed, True

    def check(self, observation: Nest, first: np.ndarray) -> np.ndarray:
        """The rows whose episodes did not survive a restore. Any other break is refused."""
        if self.observed is None:
            return np.zeros_like(first)
        same = _same_rows(observation, self.observed)
        broken = ~same & ~first
        if broken.any() and not self._was_restored:
            where = f" in environment {broken.argmax()}" if self._is_batched else ""
            raise TroupeError(
                f"select_action got another observation{where} than observe last did, though no episode had ended. "
                "Pass the same one, or call end_episodes first if you have reset the environment."
            )
        if first.any() and self._acted_on is not None:
            self._count_endings(same[first], _same_rows(self._acted_on, self.observed)[first])
        return broken

    def _count_endings(self, begins_where_it_ended: np.ndarray, last_step_changed_nothing: np.ndarray) -> None:
        if not begins_where_it_ended.all():
            self._endings_without_reset = 0
            return
        before = self._endings_without_reset
        self._endings_without_reset += int(np.count_nonzero(~last_step_changed_nothing))
        if before < _ENDINGS_UNTIL_A_WARNING <= self._endings_without_reset:
            warn(
                "each new episode begins with the observation that ended the one before. Give observe an episode's "
                "last observation, and select_action the one from reset. A gymnasium vector environment needs "
                "AutoresetMode.SAME_STEP, and its info passed to observe."
            )


def _same_rows(one: Nest, other: Nest) -> np.ndarray:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return np.logical_and.reduce([(a == b).reshape(len(a), -1).all(axis=1) for a, b in pairs])
