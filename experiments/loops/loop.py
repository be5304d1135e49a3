"""Defines what every loop does for a run, and what it reports back."""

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
    """Holds the steps, episodes and evaluations since the last report."""

    env_steps: int = 0
    episodes: Sequence[Any] = ()  # the return and length of each that ended, and its `EpisodeInfo` if it has one
    evaluations: Sequence[tuple[Evaluation, Vectors]] = ()
    episodes_each: int = 1  # each entry of `episodes` is the mean of this many


class Loop:
    """A loop alternates acting and learning, one round at a time. Between rounds, the run can be saved."""

    report_by = math.inf  # on the monotonic clock; a slow round should pause there, if it can

    @property
    def saves_replay(self) -> bool:
        return True

    def round(self, env_steps: int) -> Report:
        """Acts and learns for a short while. The run has taken `env_steps` so far."""
        raise NotImplementedError

    def settle(self) -> Iterator[Report]:
        """Waits for the rounds that were started ahead, and yields their reports. This must come before a save."""
        yield from ()

    def has_work_left(self) -> bool:
        """Whether updates are still due although the run has taken all its steps."""
        return False

    def evaluate_elsewhere(self, snapshot: Snapshot) -> bool:
        """Returns true if another process will evaluate these parameters. A later report has the result."""
        return False

    def would_lose_by_evaluation(self) -> bool:
        """Whether evaluating now would abort training episodes. Default evaluations then wait."""
        return False

    def after_evaluation(self) -> None:
        """The run calls this when it has evaluated in this process, even if a signal cut that short."""

    def call_environments(self, call: Call) -> None:
        raise call.refusal("this run steps no environment objects: it learns from a dataset")

    def metrics(self) -> dict[str, float]:
        """Returns the loop's own metrics since the last call."""
        return {}

    def seconds_elsewhere(self) -> list[dict[str, float]]:
        """Returns the stopwatch readings of the run's other processes."""
        return []

    def stop(self) -> Report:
        """Tells the loop that no more rounds will follow, and returns its last report."""
        return Report()

    def state(self) -> dict[str, Any] | None:
        """Returns what the loop needs, beside the learner and replay, to go on exactly after a resume."""
        return None
