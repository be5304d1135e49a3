"""A batch that resets within the step and gives no last observation."""

import numpy as np

from ...runtime.errors import TroupeError
from ..specs.spaces import Nest, map_spaces

_ENDINGS_TO_BE_SURE = 32
_MOSTLY = 0.9


def with_last_seen(spaces: Nest, before: Nest, after: Nest, last: np.ndarray) -> Nest:
    """Puts the observation from before the step in the place of each episode's last.

    No value is taken from it after a termination. At a time limit, actors leave the step out of replay.
    """
    return map_spaces(lambda _, old, new: np.where(last, old.T, new.T).T.copy(), spaces, before, after)


class ResetCheck:
    """Notices a batch that in truth resets a step later, or never. Its steps after an ending would be false."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._ended = name, np.zeros(count, bool)
        self._after_endings = np.zeros(3, int)  # steps, and of those: with a reward, and that ended an episode
        self._others = np.zeros(3, int)

    def note(self, reward: np.ndarray, last: np.ndarray) -> None:
        for counts, rows in ((self._after_endings, self._ended), (self._others, ~self._ended)):
            counts += rows.sum(), np.count_nonzero(reward[rows]), last[rows].sum()
        self._ended = last
        (steps, paid, ended), (other_steps, others_paid, others_ended) = self._after_endings, self._others
        if steps < _ENDINGS_TO_BE_SURE:
            return
        if not (paid or ended) and others_paid > _MOSTLY * other_steps:
            raise self._refusal("no step after an ending has a reward, as if it were spent on the reset", "NEXT_STEP")
        if ended > _MOSTLY * steps and 2 * others_ended < other_steps:
            raise self._refusal("an episode that has ended ends again at the next step", "DISABLED")

    def forget_endings(self) -> None:
        self._ended = np.zeros_like(self._ended)

    def _refusal(self, sign: str, mode: str) -> TroupeError:
        return TroupeError(
            f"{self._name} is taken to reset within the step, but {sign}. If so, set metadata['autoreset_mode'] to "
            f"AutoresetMode.{mode}. If it does reset within the step, give its last observations as info['final_obs']."
        )
