"""Leaves out of replay the steps whose next observation is unknown.

A simulator that resets within the step, and gives no `final_obs`, never shows the observation at which a time limit
cut an episode. No value can be bootstrapped for that step, so its episode is cut one step earlier. The steps of a
batch form a rectangle with no padding, so the place of the step is filled with a repeat of an earlier, true step.
The repeat is stored as an episode of one step, which no return or recurrent state joins to its neighbours.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..replay.items import Trajectory, select
from ..runtime.errors import TroupeError
from .compiled_policy import where_rows


class StandIns:
    """Keeps one true step for each environment: its latest, or for a policy with memory, its episode's first.

    A repeat starts with an empty memory, which is right only for a step that was first taken with one.
    """

    def __init__(self) -> None:
        self._kept: Trajectory | None = None

    def fill(self, step: Trajectory, unknown: np.ndarray) -> Trajectory:
        """Returns the batch's step with a repeat in each `unknown` row. The caller ends the episodes before those."""
        can_be_repeated = ~unknown & step.first if jax.tree.leaves(step.state) else ~unknown
        if self._kept is not None:
            self._kept = _choose(can_be_repeated, step, self._kept)
        elif len(rows := np.flatnonzero(can_be_repeated)):  # a row with no step of its own yet borrows another's
            self._kept = _choose(can_be_repeated, step, select(step, np.resize(rows, len(unknown))))
        if not unknown.any():
            return step
        if self._kept is None:
            raise TroupeError(
                "a time limit has cut these episodes before any step showed its next observation, so there is nothing "
                "to learn from. Give each episode's last observation as info['final_obs']."
            )
        alone: Any = unknown  # Each stand-in is an episode of one step.
        return _choose(unknown, self._kept._replace(first=alone, last=alone, version=step.version), step)

    def state(self) -> dict[str, Any]:
        return {} if self._kept is None else {"stand_ins": jax.device_get(jax.tree.leaves(self._kept))}

    def restore(self, state: Mapping[str, Any], like: Trajectory) -> None:
        leaves = state.get("stand_ins")
        self._kept = jax.tree.unflatten(jax.tree.structure(like), leaves) if leaves else None


def _choose(rows: np.ndarray, chosen: Trajectory, others: Trajectory) -> Trajectory:
    """Does `where_rows`, without copying if all rows come from one side."""
    return chosen if rows.all() else where_rows(rows, chosen, others) if rows.any() else others
