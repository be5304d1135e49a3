"""Tasks whose simulator knows more than their sensors show."""

import gymnasium
import numpy as np
import toys
from gymnasium import spaces


class Privileged(gymnasium.Env):
    """`toys.Cue`, with the steps that are left as privileged state."""

    observation_space = spaces.Dict({"state": toys.box(1), "privileged_state": toys.box(2)})

    def __init__(self, action="discrete"):
        self.task = toys.Cue(continuous=action == "box")
        self.action_space = self.task.action_space

    def reset(self, *, seed=None, options=None):
        return self.show(self.task.reset(seed=seed)[0]), {}

    def step(self, action):
        cue, *rest = self.task.step(action)
        return self.show(cue), *rest

    def show(self, cue):
        return {"state": cue, "privileged_state": np.array([cue[0], 1 - self.task.time / 8], np.float32)}
