"""Environments whose returns are known, whatever the policy does or with one best action."""

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from troupe.environments import PureStep


class Jackpot(gymnasium.Env):
    """One step. The best action pays 9,000, or 6,000 if continuous, which is far outside any default range."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        pay = 5000 + 1000 * action[0] if np.ndim(action) else [2000, 2000, 9000, 2000][action]
        return np.ones(1, np.float32), float(pay), True, False, {}


class Rent(Jackpot):
    """Every step costs 50, for ever: no one reward is out of range, but their sum is."""

    def step(self, action):
        return np.ones(1, np.float32), -50.0, False, False, {}


class Wage(gymnasium.Env):
    """Pays 1 for each of 40 steps, and shows the time."""

    observation_space = spaces.Box(0, 40, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == 40, False, {"cost": 2.0}


class PureWage:
    observation_space, action_space = Wage.observation_space, Wage.action_space

    def reset(self, key):
        return jnp.float32(0), jnp.zeros(1)

    def step(self, key, time, action):
        return time + 1, PureStep(time[None] + 1, 1.0, time == 39, False)
