"""Environments and callbacks for a researcher's daily work."""

import gymnasium
import numpy as np
from gymnasium import spaces
from toys import Cue


class Corridor(gymnasium.Env):
    """The only reward lies 24 cells on, and any wrong step ends the episode. `set_start` moves the start towards it."""

    cells = 24
    observation_space, action_space = spaces.Discrete(cells + 1), spaces.Discrete(2)

    def __init__(self):
        self.start = 0

    def set_start(self, cell):
        self.start = cell

    def reset(self, *, seed=None, options=None):
        self.cell = self.start
        return self.cell, {}

    def step(self, action):
        if action != self.cell % 3 % 2:
            return self.cell, 0.0, True, False, {}
        self.cell += 1
        return self.cell, float(self.cell == self.cells), self.cell == self.cells, False, {}


def curriculum(run, row):
    """Starts near the goal, and backs away whenever the agent mostly gets there."""
    start = run.memory.get("start", Corridor.cells)
    if start == Corridor.cells or (row.get("episode_return", 0) > 0.6 and start > 0):
        run.memory["start"] = start = start - 2
        run.call_environments("set_start", start)
    if row.get("eval_return") == 1:
        run.stop()
    return {"start": start}


def pause_halfway(run, row):
    if row["start"] <= Corridor.cells // 2:
        run.stop()


class Switched(Cue):
    """Two cells that look alike need opposite actions, so only a policy that draws at random gets through."""

    def reset(self, *, seed=None, options=None):
        self.cell = self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        goes_right = (action == 6) != (self.cell == 1)
        self.cell, self.time = max(self.cell + (1 if goes_right else -1), 0), self.time + 1
        return np.zeros(1, np.float32), -1.0, self.cell == 3, self.time == 100, {}


class Paid(Cue):
    def __init__(self, pay=1.0, bonus=0.0):
        super().__init__()
        self.pay = pay + bonus

    def step(self, action):
        return self.show(), self.pay, True, False, {}


class Robot(Cue):
    made = closed = steps = 0

    def __init__(self):
        super().__init__()
        Robot.made += 1

    def step(self, action):
        Robot.steps += 1
        return super().step(action)

    def close(self):
        Robot.closed += 1
