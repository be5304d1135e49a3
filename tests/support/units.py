"""Tasks that come in any units, and ones whose scales are awkward."""

import gymnasium
import jax.numpy as jnp
import numpy as np
from games import Nim
from gymnasium import spaces
from toys import Cue, box

# Factors and offsets of the three entries, and the factor of the reward.
UNITS = {
    "plain": (1.0, 0.0, 1.0),
    "small": (np.array([1e-6, 1e3, 0.01]), np.array([3e-6, -5e3, 7.0]), 2e-5),
    "large": (np.array([1e5, 1e-3, 40.0]), np.array([-2e5, 0.004, 0.0]), 3e4),
}


class Tank(gymnasium.Env):
    """Keep a level near a goal. The third entry never varies, and an episode terminates if the tank overflows."""

    observation_space = box(3, low=-np.inf, high=np.inf)

    def __init__(self, units="plain", continuous=False):
        self.action_space, self.units = box(1) if continuous else spaces.Discrete(3), units

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.level, self.goal), self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.show(), {}

    def show(self):
        factor, offset, _ = UNITS[self.units]
        return np.float32(np.array([self.level, self.goal, 1.0]) * factor + offset)

    def step(self, action):
        self.level += 0.3 * (action[0] if np.ndim(action) else action - 1)
        self.time += 1
        reward = (1 - abs(self.level - self.goal)) * UNITS[self.units][2]
        return self.show(), float(reward), bool(self.level > 1.3), self.time == 8, {}


class CountedNim(Nim):
    """The sticks are a quantity, and a win pays one unit of reward."""

    observation_spaces = dict.fromkeys(("first", "second"), box(3, low=-np.inf, high=np.inf))

    def __init__(self, units="plain"):
        self.factor, self.offset, self.pay = UNITS[units]

    def show(self, sticks):
        seen = jnp.array([sticks, sticks % 3, 1], jnp.float32) * self.factor + self.offset
        return dict.fromkeys(self.action_spaces, seen)

    def reset(self, key):
        state, _ = super().reset(key)
        return state, self.show(state[0])

    def step(self, key, state, actions):
        state, step = super().step(key, state, actions)
        paid = {name: self.pay * reward for name, reward in step.reward.items()}
        return state, step._replace(observation=self.show(state[0]), reward=paid)


class Awkward(Cue):
    """`Cue` with one awkward scale. Steps are counted over all episodes, so evaluation meets none of the early ones."""

    observation_space = box(2, low=-np.inf, high=np.inf)

    def __init__(self, kind, continuous=False, late=150):
        super().__init__(continuous)
        self.kind, self.late, self.steps = kind, late, 0

    def show(self):
        cue, is_late = super().show()[0], self.steps >= self.late
        if self.kind == "constant feature":
            return np.float32([cue, 1234.567])
        if self.kind == "late feature":
            return np.float32([500 + cue * is_late, 0])
        return np.float32([1e15 if self.kind == "huge observation" and self.steps in (2, 200) else cue, 0])

    def step(self, action):
        self.steps += 1
        seen, reward, *rest = super().step(action)
        if self.kind == "huge reward" and self.steps == 100 and self.np_random.random() < 0.5:
            reward = -1e12
        return seen, reward * (self.kind != "late reward" or self.steps >= self.late), *rest
