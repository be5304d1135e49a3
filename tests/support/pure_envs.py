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


class Goal(Count):
    """`Count` that reports a nested cost of 2 at each step, and success if action 1 ended it."""

    def step(self, key, state, action):
        state, step = super().step(key, state, action)
        return state, step._replace(info=step.info | {"costs": {"fuel": 2}, "is_success": action == 1})


def gymnax_pair():
    import gymnax

    return gymnax.make("CartPole-v1")


def gymnax_wrapped():
    from gymnax.wrappers.purerl import FlattenObservationWrapper

    env, params = gymnax_pair()
    return FlattenObservationWrapper(env), params


def brax_created():
    from brax import envs

    return envs.create("fast", episode_length=3)
