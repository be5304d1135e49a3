"""Environments whose right values are known, for datasets, warm starts and sweeps."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Toll(gymnasium.Env):
    """Two steps along the one open lane, of which the second costs 4. At discount 0.5 the start is worth -2."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, self.info()

    def step(self, action):
        self.place += 1
        return self.place, -4.0 if self.place == 2 else 0.0, self.place == 2, False, self.info()

    def info(self):
        return {"action_mask": np.int8([0, 0, 1])}


class Sensors(gymnasium.Env):
    """`sizes` has the width of each part of the observation, and `motors` names the parts of the action."""

    def __init__(self, sizes, motors=None):
        self.observation_space = spaces.Dict({name: spaces.Box(-1, 1, (size,)) for name, size in sizes.items()})
        parts = {name: spaces.Discrete(2) for name in motors or ()}
        self.action_space = spaces.Dict(parts) if parts else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 1.0, False, self.time == 4, {}


class Homing(gymnasium.Env):
    """A point pays for its distance from a random goal, so good steps cost far less than poor ones."""

    observation_space, action_space = spaces.Box(-9, 9, (6,)), spaces.Box(-1, 1, (6,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.time = self.np_random.uniform(-1, 1, 6).astype(np.float32), 0
        return self.offset, {}

    def step(self, action):
        cost, self.time = float(np.linalg.norm(self.offset)) + 1e-3, self.time + 1
        self.offset = np.clip(self.offset + action, -9, 9)
        return self.offset, -cost, False, self.time == 12, {}


class Unlucky(gymnasium.Env):
    """It pays 1 for each of 4 steps. Two in five of its instances pay NaN from their step `lasts` on."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, lasts=0):
        self.lasts, self.steps, self.is_doomed = lasts, 0, None

    def reset(self, *, seed=None, options=None):
        self.is_doomed = seed % 5 < 2 if self.is_doomed is None else self.is_doomed
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        reward = np.nan if self.is_doomed and self.steps > self.lasts else 1.0
        return np.float32([0]), reward, self.steps % 4 == 0, False, {}


def leave_a_mark():
    """An entry point that shows that it was called."""
    open("called", "w").close()
    return Toll()
