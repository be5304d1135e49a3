"""Environments, wrappers and batches that are easy to read wrongly."""

import gymnasium
import numpy as np
import toys
import worlds
from gymnasium import spaces


def batch(num_envs, make, kind="Sync", mode="NextStep", **options):
    """`make` is a function, or the name of one here."""
    make = globals()[make] if isinstance(make, str) else make
    return getattr(gymnasium.vector, f"{kind}VectorEnv")([make] * num_envs, autoreset_mode=mode, **options)


Counter = toys.Counter


class Drifting(toys.Counter):
    """It reuses its array too, and starts at a random place."""

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.buffer[0], self.time = self.np_random.random(), 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        self.time += 1
        return self.buffer, 0.0, False, self.time == 3, {}


class Overflowing(worlds.World):
    observation_space = spaces.Box(0, 255, (1,), np.uint8)

    def observe(self):
        return np.array([100 * self.time], np.uint16)


class Flagged(worlds.World):
    def __init__(self, key="success", flags=(False, False, False, True)):
        self.key, self.flags = key, flags

    def info(self):
        return {self.key: self.flags[self.time - 1]}


class Endless(worlds.World):
    def step(self, action):
        return self.observe(), 0.0, False, False, {"cost": 1}


class SlashedKeys(toys.Cue):
    """Two parts would have the path `a/b`, and only the second shows the cue."""

    def __init__(self):
        super().__init__()
        part = toys.box(1)
        self.observation_space = spaces.Dict({"a/b": part, "a": spaces.Dict(b=part)})

    def show(self):
        return {"a/b": np.zeros(1, np.float32), "a": {"b": super().show()}}


def masked_until_a_limit():
    return gymnasium.wrappers.TimeLimit(worlds.Masked(where="method"), 2)


class RunningMean(gymnasium.ObservationWrapper):
    def __init__(self, env, learns=True):
        super().__init__(env)
        self.mean, self.count, self.learns = 0.0, 0, learns

    def observation(self, observation):
        self.count += 1
        self.mean += self.learns * (observation - self.mean) / self.count
        return observation - self.mean


class Bookkeeper(gymnasium.Wrapper):
    """It keeps a mean for its owner, and changes nothing."""

    def __init__(self, env):
        super().__init__(env)
        self.mean, self.count = 0.0, 0

    def step(self, action):
        result = self.env.step(action)
        self.count += 1
        self.mean += (result[1] - self.mean) / self.count
        return result


class Tidy(Bookkeeper):
    """Neither its name nor its base class tells that it takes its mean from each reward."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.mean, *rest


class NormalizationLog(Bookkeeper):
    """Only its name suggests that it normalises."""


def declared_frozen(env):
    env = Tidy(env)
    env.update_running_mean = False
    return env


def frozen(env):
    env = gymnasium.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


def wrapped(wrapper):
    own = {"fixed": lambda env: RunningMean(env, learns=False)} | globals()
    return gymnasium.Wrapper((own.get(wrapper) or getattr(gymnasium.wrappers, wrapper))(gymnasium.make("Pendulum-v1")))


def each_wrapped(num_envs, wrapper, kind):
    return batch(num_envs, lambda: wrapped(wrapper), kind)


def all_wrapped(num_envs, wrapper):
    return getattr(gymnasium.wrappers.vector, wrapper)(batch(num_envs, lambda: gymnasium.make("Pendulum-v1")))


def invaders(num_envs, how="make_vec", by_life=False):
    import ale_py.vector_env

    if how == "class":
        return ale_py.vector_env.AtariVectorEnv("space_invaders", num_envs)
    if how == "instances":
        return batch(num_envs, lambda: worlds.own_breakout(by_life=True))
    envs = gymnasium.make_vec("ALE/SpaceInvaders-v5", num_envs, episodic_life=by_life)
    return gymnasium.vector.VectorWrapper(envs) if how == "wrapped" else envs


class Simulator:
    """It steps a batch, by no library's interface."""

    observation_space, action_space = toys.box(1), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.count = num_envs

    def reset(self, *, seed=None, options=None):
        return np.zeros((self.count, 1), np.float32), {}

    def step(self, actions):
        return self.reset()[0], np.zeros(self.count), np.zeros(self.count, bool), np.zeros(self.count, bool), {}


def four_simulated():
    return Simulator(4)


def four_in_one_space():
    simulator = Simulator(4)
    simulator.observation_space = toys.box(4, 1)
    return simulator
