"""Small environments whose right answers are known."""

import copy
import os
import time
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces


def box(*shape, low=-1.0, high=1.0, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


class Cue(gymnasium.Env):
    """Each of 8 steps shows -1 or 1, and pays up to 1 for the action that matches. Random play earns about 4."""

    observation_space = box(1)

    def __init__(self, continuous=False, render_mode=None):
        self.action_space = box(1, low=2.0, high=6.0) if continuous else spaces.Discrete(2, start=5)
        self.continuous, self.render_mode = continuous, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def show(self):
        self.cue = 1 if self.np_random.random() < 0.5 else -1
        return np.array([self.cue], np.float32)

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = 1 - abs(action[0] - (4 + self.cue)) / 2 if self.continuous else float(action - 5 == (self.cue > 0))
        self.time += 1
        return self.show(), float(reward), False, self.time == 8, {}

    def render(self):
        return np.full((16, 16, 3), 100 + 100 * self.cue, np.uint8)


class PixelCue(Cue):
    """The cue is a bright square on the left or the right."""

    observation_space = box(12, 12, 1, low=0, high=255, dtype=np.uint8)

    def show(self):
        super().show()
        image, top = np.zeros((12, 12, 1), np.uint8), self.np_random.integers(9)
        image[top : top + 3, 4 + 3 * self.cue :][:, :3] = 255
        return image


class Recall(Cue):
    """The cue shows only at the first of three steps, and only the last action pays."""

    def step(self, action):
        self.time += 1
        is_high = action[0] > 4 if self.continuous else action == 6
        reward = float(self.time == 3 and is_high == (self.cue > 0))
        return np.zeros(1, np.float32), reward, self.time == 3, False, {}


class Constant(Cue):
    """Reward 1 for ever, cut off by a time limit."""

    def step(self, action):
        self.time += 1
        return self.show(), 1.0, False, self.time == 3, {}


class Endless(Cue):
    def step(self, action):
        return self.show(), 1.0, False, False, {}


class Counter(gymnasium.Env):
    """Observes its step number, in one array that it reuses."""

    observation_space, action_space = box(1, low=0, high=99, dtype=np.float64), spaces.Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates, self.buffer = length, terminates, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.buffer[0] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        ended = self.buffer[0] == self.length
        return self.buffer, self.buffer[0], ended and self.terminates, ended and not self.terminates, {}


class Unrepeatable(Cue):
    observation_space = box(2)

    def show(self):
        return np.append(super().show(), np.float32(np.random.default_rng().random()))


class Faulty(Cue):
    """Goes wrong from its step `at` on; with `while_exists`, only while that file does, which it then removes."""

    def __init__(self, fault, at=3, while_exists=None):
        super().__init__()
        self.fault, self.at, self.trigger, self.steps = fault, at, while_exists and Path(while_exists), 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps < self.at:
            return observation, reward, *rest
        if self.trigger:
            try:
                self.trigger.unlink()
            except FileNotFoundError:
                return observation, reward, *rest
        if self.fault == "crash":
            raise RuntimeError("the simulator exploded")
        if self.fault == "hang":
            time.sleep(3600)
        if self.fault == "no return":
            return None
        faults = {
            "nan": (observation * np.nan, reward),
            "shape": (np.zeros(3), reward),
            "reward": (observation, np.inf),
            "huge reward": (observation, 1e39),
            "rewards": (observation, [1.0, 2.0]),
        }
        return *faults[self.fault], *rest


class DependsOnTheProcess(Cue):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(int(os.environ.get("TOY_ACTIONS", 2)), start=5)


class WidthBySeed(gymnasium.Env):
    def __init__(self, seed):
        self.observation_space, self.action_space = box(1 + seed % 997), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape), {}


class OldGym:
    observation_space, action_space = box(1), spaces.Discrete(2)

    def reset(self):
        return np.zeros(1)


class OldStep(Cue):
    def step(self, action):
        return self.show(), 0.0, False, {}


class DmCounter(dm_env.Environment):
    def __init__(self, terminates=False):
        self.end = dm_env.termination if terminates else dm_env.truncation

    def reset(self):
        self.time = 0
        return dm_env.restart({"time": np.float64(0)})

    def step(self, action):
        self.action_spec().validate(action)
        self.time += 1
        return (self.end if self.time == 3 else dm_env.transition)(1.0, {"time": np.float64(self.time)})

    def observation_spec(self):
        return {"time": specs.Array((), np.float64)}

    def action_spec(self):
        return specs.DiscreteArray(3)


EVERY_OBSERVATION = {
    "matrix": box(2, 3, dtype=np.float64),
    "scalar": box(),
    "half": box(2, dtype=np.float16),
    "integers": box(2, low=-5, high=5, dtype=np.int64),
    "bytes": box(4, low=0, high=255, dtype=np.uint8),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, 7]]),
    "multi_binary": spaces.MultiBinary(3),
    "image": box(8, 8, 3, low=0, high=255, dtype=np.uint8),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Dict({"deep": box(1)})]),
}
OBSERVATIONS = EVERY_OBSERVATION | {
    "all": spaces.Dict(EVERY_OBSERVATION),
    "masked": spaces.Dict(EVERY_OBSERVATION | {"action_mask": spaces.MultiBinary(4)}),
    "frames": box(4, 36, 36, low=0, high=255, dtype=np.uint8),
    "text": spaces.Dict({"arm": spaces.Tuple([box(1), spaces.Text(4)])}),
}
SOME_ACTIONS = {
    "discrete": spaces.Discrete(4, start=2),
    "box": spaces.Box(np.array([[0.0, -3.0], [1.0, 5.0]]), np.array([[1.0, 7.0], [1.0, 5.1]]), dtype=np.float64),
    "scalar": box(low=0.1, high=0.3, dtype=np.float16),
    "unbounded": box(2, low=-np.inf, high=np.inf),
    "multi_discrete": spaces.MultiDiscrete([2, 5], start=[3, -1]),
    "multi_binary": spaces.MultiBinary([2, 2]),
}
ACTIONS = SOME_ACTIONS | {"all": spaces.Dict(SOME_ACTIONS | {"tuple": spaces.Tuple([spaces.Discrete(2), box(1)])})}
ACTIONS["bounded"] = spaces.Dict({key: part for key, part in ACTIONS["all"].items() if key != "unbounded"})
ACTIONS["boxes"] = spaces.Dict({"arm": box(2), "hand": box(1, low=0.0)})


class Spaces(gymnasium.Env):
    """Observes at random, and insists on actions that are in its space and allowed by its mask."""

    def __init__(self, observation="all", action="discrete"):
        self.observation_space, self.action_space = OBSERVATIONS[observation], ACTIONS[action]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.show(), {}

    def show(self):
        self.shown = self.observation_space.sample()
        if isinstance(self.shown, dict) and "action_mask" in self.shown:
            self.shown["action_mask"][self.time % 4] = 1
        return self.shown

    def step(self, action):
        assert self.action_space.contains(action), action
        if isinstance(self.shown, dict) and "action_mask" in self.shown:
            assert self.shown["action_mask"][action - 2], "a masked action was chosen"
        self.time += 1
        return self.show(), 1.0, self.time == 5, False, {}


class OwnSpaces(Spaces):
    """Draws its observations from a copy of the space, so that other instances do not move its random numbers."""

    def __init__(self, observation="all", action="discrete"):
        super().__init__(observation, action)
        self.observation_space = copy.deepcopy(self.observation_space)


gymnasium.register("Cue-v0", "toys:Cue")
