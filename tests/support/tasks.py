"""Small tasks that only a sound learner solves."""

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from toys import Cue, PixelCue, Spaces, box


class FarCue(Cue):
    """The cue is a hundredth either side of 50, which a network only sees once it is standardised."""

    observation_space = box(1, low=49.0, high=51.0)

    def show(self):
        return 50 + super().show() / 100


class FaintPixelCue(PixelCue):
    """The square is one shade above a bright background."""

    def show(self):
        return 200 + super().show() // 255


class Putt(gymnasium.Env):
    """The first action pays nothing, but sets where the ball lies. The second changes nothing, and is paid by that lie.

    The hole is at -0.5 or 0.5. Perfect play earns 1, and any play that ignores the hole at most 0.5.
    """

    observation_space, action_space = box(3, low=-2.0, high=2.0), box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hole, self.miss = self.np_random.choice([-0.5, 0.5]), None
        return np.array([self.hole, 0, 0], np.float32), {}

    def step(self, action):
        if self.miss is None:
            self.miss = abs(action[0] - self.hole)
            return np.array([0, 1, self.miss], np.float32), 0.0, False, False, {}
        return np.zeros(3, np.float32), float(1 - self.miss), True, False, {}


class PaidSpaces(Spaces):
    """Each of five steps pays from 0 to 1, by how high the action is among those allowed. Random play earns 2.5."""

    def step(self, action):
        if isinstance(self.shown, dict) and "action_mask" in self.shown:
            allowed = np.flatnonzero(self.shown["action_mask"]) + 2
            heights = [np.sum(action > allowed) / (len(allowed) - 1) if len(allowed) > 1 else 1.0]
        else:
            heights = _heights(self.action_space, action)
        observation, _, *rest = super().step(action)
        return observation, float(np.mean(heights)), *rest


def _heights(space, action):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return jax.tree.leaves([_heights(space[key], action[key]) for key in keys])
    if isinstance(space, spaces.Box):
        low, high = (np.float64(space.low), np.float64(space.high)) if space.is_bounded() else (-1.0, 1.0)
        return [np.clip((action - low) / np.maximum(high - low, 1e-9) + (high == low) / 2, 0, 1).mean()]
    if isinstance(space, spaces.MultiBinary):
        return [np.mean(action)]
    return [np.mean((action - space.start) / ((space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1))]


class Signal(gymnasium.Env):
    """Two inputs name the right action of three, and the rest never change. Perfect play earns 1."""

    observation_space, action_space = box(8, low=0.0), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.shown = np.array([self.side, 1 - self.side, 1, 0, 1, 0, 1, 0.5], np.float32)
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == 2 * self.side), True, False, {}
