"""Environments written in JAX, small enough that every right answer can be worked out by hand."""

import gymnasium
import jax
import jax.numpy as jnp

from troupe.environments import PureStep


class Count:
    """Observes its step and a draw made at the reset. The reward is 1; action 1 terminates; `length` truncates."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 1000, (2,))

    def __init__(self, length=5, nan_at=-1):
        self.length, self.nan_at = length, nan_at

    def reset(self, key):
        draw = jax.random.uniform(key)
        return (0, draw), jnp.array([0, draw])

    def step(self, key, state, action):
        time, draw = state[0] + 1, state[1]
        observation = jnp.array([time, jnp.where(time == self.nan_at, jnp.nan, draw)])
        return (time, draw), PureStep(observation, 1.0, action == 1, time >= self.length, {"time": time})
