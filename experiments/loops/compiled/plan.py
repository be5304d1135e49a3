"""The host plans a call's rounds from the table's pace. A plan depends on no seed and on nothing that is learned."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from ....environments.pure.batch import STEPS_IN_A_LAP
from ....replay import Table
from ....replay.device.ring import Cursor
from ....replay.device.window import Window

MOST_ROUNDS = 4096
_SECONDS_PER_CALL = 0.5
_MOST_GROWTH = 8


class Position(NamedTuple):
    """The counts that the device needs as it goes."""

    lap: Any  # each environment has taken `lap * STEPS_IN_A_LAP + step` steps in the whole run
    step: Any
    filled: Any  # steps in the window
    cursor: Cursor

    @classmethod
    def after(cls, steps: int, filled: int, cursor: Cursor) -> "Position":
        lap, step = divmod(steps, STEPS_IN_A_LAP)
        return cls(np.uint32(lap), np.uint32(step), np.int32(filled), cursor)


class Plan(NamedTuple):
    """In each of the first `rounds` rounds, act for `steps`, and then make `calls` calls of the learner: 0 or 1."""

    start: Position
    total_steps: Any
    rounds: Any
    steps: Any
    calls: Any
    progress: Any


@dataclasses.dataclass
class Budget:
    """The most steps and learner's calls in a plan. They follow the clock, so that Ctrl-C is answered soon.

    How rounds are grouped into plans changes no result.
    """

    steps: int = 32
    calls: int = 1

    def adapt(self, steps: int, calls: int, seconds: float) -> None:
        def adapted(limit: int, made: int) -> int:
            return max(int(min(made * _SECONDS_PER_CALL / max(seconds, 1e-9), _MOST_GROWTH * limit, 2**30)), 1)

        self.steps = adapted(self.steps, steps) if steps else self.steps
        self.calls = adapted(self.calls, calls) if calls else self.calls


@dataclasses.dataclass(frozen=True)
class Planner:
    """As in the host loop without overlap: act until a call is due, and make every call that is due."""

    window: Window
    width: int  # environments on all devices
    items_per_call: int
    total_steps: int

    def plan(
        self, table: Table, start: Position, env_steps: int, scheduled_steps: int, stop_at: int, budget: Budget
    ) -> tuple[Plan, list[int]]:
        """Up to the step that reaches `stop_at`. Also the learner's `scheduled_steps` before each round, and last."""
        inserted, sampled, filled = table.inserted, table.sampled, int(start.filled)
        left = min(math.ceil(max(min(stop_at, self.total_steps) - env_steps, 0) / self.width), budget.steps)
        left, calls_left = min(left, STEPS_IN_A_LAP - int(start.step)), budget.calls  # a plan stays in one lap
        rounds: list[tuple[int, int, float]] = []
        scheduled = [scheduled_steps]
        while calls_left and len(rounds) < MOST_ROUNDS:
            needed, steps = table.pace.inserts_needed(sampled + self.items_per_call), 0
            if needed > inserted:
                steps = min(self.window.steps_until(math.ceil((needed - inserted) / self.width), filled), left)
                items, filled = self.window.after(steps, filled)
                inserted, env_steps, left = inserted + items * self.width, env_steps + steps * self.width, left - steps
            learns = needed <= inserted and env_steps < stop_at
            if not (steps or learns):
                break
            rounds.append((steps, learns, min(scheduled_steps / self.total_steps, 1.0)))
            if learns:
                sampled, calls_left = sampled + self.items_per_call, calls_left - 1
                scheduled_steps = env_steps if env_steps < self.total_steps else scheduled_steps
            scheduled.append(scheduled_steps)
        columns = np.zeros((3, MOST_ROUNDS))
        columns[:, : len(rounds)] = np.reshape(rounds, (-1, 3)).T
        (acts, calls), progress = columns[:2].astype(np.int32), columns[2].astype(np.float32)
        plan = Plan(start, np.float32(self.total_steps), np.int32(len(rounds)), acts, calls, progress)
        return plan, scheduled
