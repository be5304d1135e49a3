"""Controllers in plain Python, and tasks for imitation and budgets."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import toys
from toys import box

from troupe.environments import PureStep


def follow_the_cue(seen):
    return 5 + int(seen[0] > 0)


def push_with_the_cue(seen):
    return 4 + seen


def always_high(seen):
    return 6


def first_choice(seen):
    return 0


def unpaid_cue(**arguments):
    return gymnasium.wrappers.TransformReward(toys.Cue(**arguments), lambda _: 0.0)


class Tired:
    """Follows the cue for three steps of each episode, and then does the opposite."""

    def reset(self):
        self.steps = 0

    def __call__(self, seen):
        self.steps += 1
        return follow_the_cue(seen if self.steps <= 3 else -seen)


class Toll(gymnasium.Env):
    """Each of 10 steps pays the speed, from 0 to 1, and costs its square. A budget of 2.5 allows a return of 5."""

    observation_space, action_space = box(1), box(1, low=0.0)

    def __init__(self, unit=1.0, least=0.0):
        self.unit, self.least = unit, least

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time, speed = self.time + 1, float(action[0])
        info = {"cost": self.unit * (self.least + speed**2), "noise": speed}
        return np.zeros(1, np.float32), speed, False, self.time == 10, info


class JaxToll:
    observation_space, action_space = Toll.observation_space, Toll.action_space

    def reset(self, key):
        return 0, jax.random.uniform(key, (1,))

    def step(self, key, time, action):
        seen = jax.random.uniform(key, (1,))
        return time + 1, PureStep(seen, action[0], False, time == 9, {"cost": jnp.square(action[0])})


class Exit(gymnasium.Env):
    """Action 1 ends the episode, and action 0 goes on for up to 8 steps. Nothing pays."""

    observation_space, action_space = box(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.time += 1
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), 0.0, bool(action), self.time == 8, {}


def leave(seen):
    return 1


class Glimpse(toys.Cue):
    """`sensor` shows the cue, upside down. `truth` shows it as it is."""

    observation_space = gymnasium.spaces.Dict(sensor=box(1), truth=box(1))

    def show(self):
        return {"truth": (cue := super().show()), "sensor": -cue}


def read_the_truth(seen):
    return follow_the_cue(seen["truth"])
