"""Works out on the host how many steps and updates each round has. That follows from replay's pace alone."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from ....configs.run import RunConfig
from ....replay.device.steps import items_completed
from ....replay.pacing import Pace
from ....runtime.fixed_loops import can_end_early

_MOST_STEPS = 1024  # in a round, unless one item takes more
_MOST_ROUNDS = 1024
_TURNS_IN_A_CALL = 512  # steps and updates: enough to hide the host's work, and few enough to answer Ctrl-C
_FEWEST_ROUNDS = 16  # between rows, for rounds to be grouped; then at most one in so many is idle


@dataclasses.dataclass(frozen=True)
class RoundShape:
    """A round steps `width` environments `steps` times, and then makes `calls` calls of the learner."""

    width: int  # 0 on a dataset
    steps: int
    calls: int
    rounds: int  # in one call to the device

    @classmethod
    def of(cls, run: RunConfig, pace: Pace, width: int, period: int, items_per_call: int, updates: int) -> "RoundShape":
        """Returns the smallest shape that a steady run fills. One call of the learner makes `updates`."""
        steps, calls = 0, 1
        if width:
            inserts_per_call = items_per_call / pace.samples_per_insert / width  # of each environment
            steps = period * max(min(math.ceil(inserts_per_call - 1e-9), _MOST_STEPS // period), 1)
            calls = max(math.floor(1 / inserts_per_call + 1e-9), 1)
        if can_end_early():
            return cls(width, steps, calls, _MOST_ROUNDS)
        between_rows = min(filter(None, (run.log_period, run.period_of_scores))) / (steps * width or updates)
        most = _TURNS_IN_A_CALL // (steps + calls * updates)
        if min(between_rows, most) < _FEWEST_ROUNDS:
            return cls(width, steps, calls, 1)
        return cls(width, steps, calls, math.ceil(between_rows / math.ceil(between_rows / most)))


class RoundSchedule(NamedTuple):
    """Gives for each round how many steps and calls are due, and the run's progress at each call."""

    rounds: Any
    steps: Any
    calls: Any
    progress: Any
    total_steps: Any


@dataclasses.dataclass
class Scheduler:
    """Schedules as the host loop does without overlap: it acts until a call is due, and then makes all that are.

    Its counts include all that it has scheduled, which may be more than the device has done.
    """

    run: RunConfig
    shape: RoundShape
    pace: Pace
    period: int
    items_per_call: int
    updates_per_call: int
    steps: int  # of all environments; on a dataset, updates
    inserted: int
    sampled: int
    until_item: int
    scheduled_steps: int

    @property
    def position(self) -> tuple[Any, ...]:
        """Schedulers of runs that are alike give the same schedule from the same position."""
        return self.pace, self.steps, self.inserted, self.sampled, self.until_item, self.scheduled_steps

    @property
    def has_work_left(self) -> bool:
        return self.steps < self.run.steps or (self.shape.width > 0 and self._inserts_missing() <= 0)

    def next_rounds(self, most_rounds: int) -> tuple[RoundSchedule, list[int]]:
        """Schedules rounds up to the next row or evaluation, so that those do not depend on `most_rounds`.

        It also returns `scheduled_steps` before each call of the learner, and after the last.
        """
        run, shape = self.run, self.shape
        report_at = self._next_multiple(run.log_period, run.period_of_scores)
        # A period that the user has set is kept exactly. Any other waits for the end of a round.
        pause_at = min(self._next_multiple(run.log_every, run.eval_every and run.period_of_scores), run.steps)
        steps, calls = np.zeros((2, shape.rounds), np.int32)
        progress, scheduled, rounds = np.zeros((shape.rounds, shape.calls), np.float32), [self.scheduled_steps], 0
        while rounds < min(most_rounds, shape.rounds) and self.steps < report_at and self.has_work_left:
            steps[rounds], made = self._act(pause_at), 0
            while made < shape.calls and self._inserts_missing() <= 0:
                progress[rounds, made], made = self._learn(), made + 1
                scheduled.append(self.scheduled_steps)
            calls[rounds], rounds = made, rounds + 1
        return RoundSchedule(np.int32(rounds), steps, calls, progress, np.float32(run.steps)), scheduled

    def _act(self, pause_at: float) -> int:
        width = self.shape.width
        if (missing := self._inserts_missing()) <= 0:
            return 0
        needed = self.until_item + (math.ceil(missing / width) - 1) * self.period
        steps = min(needed, self.shape.steps, math.ceil((pause_at - self.steps) / width))
        items, self.until_item = items_completed(steps, self.until_item, self.period)
        self.inserted, self.steps = self.inserted + items * width, self.steps + steps * width
        return steps

    def _learn(self) -> float:
        """Returns the progress for this call, which counts the steps before its batch, as `Learner` does."""
        progress = (self.scheduled_steps if self.shape.width else self.steps) / self.run.steps
        self.sampled += self.items_per_call
        if not self.shape.width:
            self.steps += self.updates_per_call
        elif self.steps < self.run.steps:
            self.scheduled_steps = self.steps
        return min(progress, 1.0)

    def _inserts_missing(self) -> int:
        return self.pace.inserts_needed(self.sampled + self.items_per_call) - self.inserted

    def _next_multiple(self, *periods: int | None) -> float:
        """Ignores multiples at or past the run's end, since the last row waits for all the updates."""
        multiples = ((self.steps // period + 1) * period for period in periods if period)
        return min((each for each in multiples if each < self.run.steps), default=math.inf)
