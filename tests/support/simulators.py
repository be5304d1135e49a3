"""Simulators in the manner of Isaac Lab, with torch tensors or, where torch is not installed, NumPy's arrays."""

from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

made = []


class Pointing:
    """Each step shows a target, and pays up to 1 for an action near it. With `flat`, it pays 1 whatever is done.

    Episodes only ever reach their time limit, at different steps. It writes to the same buffers at every step.
    """

    single_observation_space = spaces.Dict({"policy": spaces.Box(-np.inf, np.inf, (1,))})
    single_action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, library="numpy", flat=False, once=True, mode="same", final=False):
        assert not (once and made), "a process has one simulation context"
        made.append(self)
        self.xp = xp = __import__(library)
        self.num_envs, self.flat, self.mode, self.final, self.closes, self.pay = num_envs, flat, mode, final, 0, 1.0
        self.target, self.time = xp.zeros((num_envs, 1), dtype=xp.float32), xp.zeros(num_envs, dtype=xp.int64)
        self.limit = 3 + xp.arange(num_envs) % 3

    def reset(self, seed=None, options=None):
        assert not options, "it resets as a whole"
        self.random = np.random.default_rng(seed)
        self.time[:] = 0
        return self.show(), {}

    def show(self):
        self.target[:] = self.xp.asarray(self.random.uniform(-1, 1, (self.num_envs, 1)), dtype=self.xp.float32)
        return {"policy": self.target}

    def step(self, action):
        assert type(action) is type(self.target) and action.dtype == self.xp.float32
        action -= self.target  # in place, as a simulator may
        reward = self.pay * (1 - (not self.flat) * abs(action[:, 0]))
        was_late = self.time >= self.limit
        self.time += 1
        is_late = self.time >= self.limit
        if self.mode == "same":
            self.time[is_late] = 0
        elif self.mode == "next":
            self.time[was_late], reward[was_late], is_late[was_late] = 0, 0, False
        elif self.mode == "never":  # but for one early ending that it gets over
            is_late[2] |= self.time[2] == 1
        info = {"log": {"mean": reward.mean()}, "time_outs": is_late, "miss": abs(action[:, 0])}
        info |= {"final_obs": {"policy": self.target * 0 + 7}} if self.final else {}
        return self.show(), reward, is_late & False, is_late, info

    def set_pay(self, pay):
        self.pay = pay

    def close(self):
        self.closes += 1


class AsAVectorEnv(Pointing, VectorEnv):
    metadata = {"autoreset_mode": "SameStep"}


class AsAnEnv(Pointing, gymnasium.Env):
    observation_space, action_space = Pointing.single_observation_space, Pointing.single_action_space

    def reset(self, *, seed=None, options=None):
        return super().reset(seed, options)


def as_gymnasium_makes_it(num_envs, library="numpy"):
    return gymnasium.wrappers.OrderEnforcing(AsAnEnv(num_envs, library))


class Wheel:
    """Three states follow each other whatever is done, and pay 1, 2 and 3. It gives no last observations.

    An episode starts anywhere. Its time limit is `limit`, or with `spread`, up to that much more or less.
    """

    single_observation_space, single_action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(2)

    def __init__(self, num_envs, limit=3, spread=0):
        self.num_envs, self.limit = num_envs, limit - spread + np.arange(num_envs) % (2 * spread + 1)

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        self.place, self.time = self.random.integers(3, size=self.num_envs), np.zeros(self.num_envs, int)
        return self.show(), {}

    def show(self):
        return np.eye(3, dtype=np.float32)[self.place]

    def step(self, action):
        reward, self.time = self.place + 1.0, (self.time + 1) % self.limit
        is_late = self.time == 0
        self.place = np.where(is_late, self.random.integers(3, size=self.num_envs), (self.place + 1) % 3)
        return self.show(), reward, np.zeros(self.num_envs, bool), is_late, {}


class WheelAsAVectorEnv(Wheel, VectorEnv):
    """Unlike a simulator, it can be made any number of times."""

    metadata = {"autoreset_mode": "SameStep"}


class Unseeded(Wheel):
    def reset(self):
        return super().reset()


class UnseededVectorEnv(Unseeded, VectorEnv):
    pass


class IsaacLab(Wheel):
    """It has Isaac Lab's `cfg` and groups of observations, and takes and gives a `Discrete` value as a column."""

    single_observation_space = spaces.Dict(policy=spaces.Discrete(3), critic=Wheel.single_observation_space)

    def __init__(self, num_envs, is_finite_horizon=False):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(is_finite_horizon=is_finite_horizon)

    def show(self):
        return {"policy": self.place[:, None], "critic": super().show()}

    def step(self, action):
        assert action.shape == (self.num_envs, 1)
        return super().step(action)


class WithACriticGroup(Wheel):
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 1, (1,)), critic=Wheel.single_observation_space)

    def show(self):
        return {"policy": super().show()[:, :1], "critic": super().show()}
