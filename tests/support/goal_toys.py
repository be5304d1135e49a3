"""Environments with goals, whose relabelled steps can be worked out by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces
from toys import box


class Ladder(gymnasium.Env):
    """It climbs one rung a step, whatever the action. Rungs are numbered on across episodes, so no two are alike.

    The reward is lopsided, so that swapped goals show.
    """

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), box(1, low=0, high=1e6)))
    action_space = spaces.Discrete(2)

    def __init__(self, length=4, crashes=False):
        self.length, self.crashes, self.rung = length, crashes, 0

    def reset(self, *, seed=None, options=None):
        self.rung = (self.rung // 100 + 1) * 100
        self.top = self.rung + self.length
        return self.show(), {}

    def show(self):
        return {
            "achieved_goal": np.array([self.rung], np.float32),
            "desired_goal": np.array([self.top + 50], np.float32),
        }

    def step(self, action):
        self.rung += 1
        ended, shown = self.rung == self.top, self.show()
        reward = self.compute_reward(shown["achieved_goal"], shown["desired_goal"], info := {"toll": 0.25})
        return shown, reward, ended and self.crashes, ended and not self.crashes, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 10.0 if achieved_goal[0] == desired_goal[0] else float(achieved_goal[0] - desired_goal[0])


class EndingLadder(Ladder):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)  # as the mazes have it, wrong for a batch


class TollLadder(Ladder):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["toll"]


class Reach(gymnasium.Env):
    """A point must stop within 0.15 of its goal. Random play all but never does."""

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), box(2, low=-2, high=2)))
    action_space = box(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.time = np.clip(self.place + 0.4 * action, -2, 2), self.time + 1
        reward = self.compute_reward(self.place, self.goal, {})
        shown = {"achieved_goal": self.place, "desired_goal": self.goal}
        return shown, reward, False, self.time == 10, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.15)
