"""Environments written in JAX that give what a run must not learn from, and wrappers that keep statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pure_envs import Count

from troupe.environments import PureStep

_SPACES = {
    "choice": spaces.Discrete(4),
    "offset": spaces.Discrete(3, start=1),
    "switches": spaces.MultiBinary(2),
    "bytes": spaces.Box(0, 255, (2,), np.uint8),
}


class Strays:
    """Observes 1 until step `at` of an episode, and then `value`. Step 0 is the reset."""

    action_space = spaces.Discrete(2)

    def __init__(self, space="choice", value=4, at=4):
        self.observation_space, self.value, self.at = _SPACES[space], value, at

    def observe(self, time):
        return jnp.full(self.observation_space.shape, jnp.where(time == self.at, self.value, 1))

    def reset(self, key):
        return 0, self.observe(0)

    def step(self, key, time, action):
        return time + 1, PureStep(self.observe(time + 1), 0.0, time == 5, False)


class Succeeds(Count):
    """Reports `value` under `key` at the last of its five steps, which no action brings forward."""

    def __init__(self, key="success", value=True):
        super().__init__()
        self.key, self.value = key, np.array(value)

    def step(self, key, state, action):
        state, step = super().step(key, state, 0)
        return state, step._replace(info={self.key: jnp.where(step.truncated, self.value, False)})


class Dice(Count):
    """Pays a random number at each step, and nothing else is random."""

    def step(self, key, state, action):
        state, step = super().step(key, state, 0)
        return state, step._replace(reward=jax.random.uniform(key))


class Moments(NamedTuple):
    inner: Any
    mean: Any
    count: Any


class Passing:
    def __init__(self, env):
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    def reset(self, key):
        return self.env.reset(key)

    def step(self, key, state, action):
        return self.env.step(key, state, action)


class Centered(Passing):
    """Takes the running mean off each observation."""

    pack = Moments

    def reset(self, key):
        inner, observation = self.env.reset(key)
        return self.pack(inner, observation, 1), observation * 0

    def step(self, key, state, action):
        inner, step = self.env.step(key, state[0], action)
        mean = state[1] + (step.observation - state[1]) / (state[2] + 1)
        return self.pack(inner, mean, state[2] + 1), step._replace(observation=step.observation - mean)


class NormalizeObservation(Centered):
    pack = staticmethod(lambda *parts: parts)


class NormalizeByConstants(Passing):
    pass


class Estimates(Centered):
    """No wrapper: its mean belongs to the episode."""

    def __init__(self):
        self.observation_space, self.action_space = Count.observation_space, Count.action_space

    env = Count()


def centered():
    return Passing(Centered(Count()))


def normalized():
    return NormalizeObservation(Count())


def estimates():
    return NormalizeByConstants(Estimates())
