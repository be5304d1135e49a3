"""Simulators in the manner of Isaac Lab, with torch tensors or, where torch is not installed, NumPy's arrays."""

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
