"""What every loop does for a run, and what it reports back."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...actors.evaluator import Evaluation
from ...environments.host.calls import Call
from ...learners.layout import Vectors
from ...learners.snapshots import Snapshot


@dataclasses.dataclass(frozen=True)
class Report:
    """What has happened since the last one."""

    env_steps: int = 0
    episodes: Sequence[Any] = ()  # the return and length of each that ended, and its `EpisodeInfo` if it has one
    evaluations: Sequence[tuple[Evaluation, Vectors]] = ()
    episodes_each: int = 1  # that an entry of `episodes` is the mean of


class Loop:
    """A way to alternate acting and learning. Between rounds, all state is consistent."""

    report_by = math.inf  # on the monotonic clock; a slow round should pause there, if it can

    @property
    def saves_replay(self) -> bool:
        return True

    def round(self, env_steps: int) -> Report:
        """`env_steps` of the run have been taken before."""
        raise NotImplementedError

    def settle(self) -> Iterator[Report]:
        """The reports of rounds that it has begun ahead. Only after them can it be saved."""
        yield from ()

    def has_work_left(self) -> bool:
        """Whether it needs more rounds although the run has all its steps."""
        return False

    def evaluate_elsewhere(self, snapshot: Snapshot) -> bool:
        """Whether it has taken on this evaluation, for a later report."""
        return False

    def would_lose_by_evaluation(self) -> bool:
        """If so, one whose period the user has not set is put off."""
        return False

    def after_evaluation(self) -> None:
        """One that this process has played, to its end or not."""

    def call_environments(self, call: Call) -> None:
        raise call.refusal("this run steps no environment objects: it learns from a dataset")

    def metrics(self) -> dict[str, float]:
        """Since the last call."""
        return {}

    def seconds_elsewhere(self) -> list[dict[str, float]]:
        """What the stopwatches of its other processes read."""
        return []

    def stop(self) -> Report:
        """No more rounds will follow."""
        return Report()

    def state(self) -> dict[str, Any] | None:
        """What it needs to go on exactly, beside the learner and the table."""
        return None
