"""Environments in JAX in which a loaded policy plays."""

import jax.numpy as jnp
import pure_toys

from troupe.experiments import load_policy


class Watched(pure_toys.Cue):
    """The run's policy plays in the agent's place, so the return is that policy's."""

    def __init__(self, run):
        super().__init__()
        self.player = load_policy(run)

    def step(self, key, state, action):
        return super().step(key, state, self.player(state[1]))


class WatchedRecall(pure_toys.Recall):
    """The same with memory, which the environment keeps in its own state."""

    def __init__(self, run):
        super().__init__()
        self.player = load_policy(run)

    def reset(self, key):
        game, cue = super().reset(key)
        return (game, cue, self.player.initial_state), jnp.zeros(1)

    def step(self, key, state, action):
        game, seen, memory = state
        action, memory = self.player.step(seen, memory)
        game, step = super().step(key, game, action)
        return (game, step.observation, memory), step
