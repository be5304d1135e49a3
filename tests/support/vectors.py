"""Factories of gymnasium vector environments."""

import gymnasium
import numpy as np
import toys
import worlds


class Walk(worlds.Masked):
    """Shows its step and its length, which with its mask follows from its place in the batch."""

    observation_space = toys.box(2, low=0, high=9)

    def __init__(self, length, where):
        super().__init__(where=where)
        self.length = length

    def change(self):
        self.mask = self.mask_for((self.time + self.length) % 2)

    def observe(self):
        return np.array([self.time, self.length], np.float32)

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        ends = self.time == self.length
        info = info | {"cost": self.time} | ({"is_success": self.length == 2} if ends else {})
        return observation, reward, ends and self.length == 2, ends and self.length != 2, info

    def lengthen(self, length):
        self.length = length


def walks(num_envs, mode="NextStep", where="info", kind="SyncVectorEnv"):
    makers = [lambda row=row: Walk(2 + row, where) for row in range(num_envs)]
    context = {"context": "spawn"} if kind == "AsyncVectorEnv" else {}
    return getattr(gymnasium.vector, kind)(makers, autoreset_mode=mode, **context)


def cues(num_envs):
    return gymnasium.vector.SyncVectorEnv([toys.Cue] * num_envs)


def three_cues():
    return cues(3)


def three_whatever_is_asked(num_envs):
    return cues(3)


def single(num_envs=1):
    return toys.Cue()


def wrapped_cartpoles(num_envs):
    return gymnasium.vector.VectorWrapper(gymnasium.make_vec("CartPole-v1", num_envs))


def mislabelled(num_envs):
    envs = walks(num_envs, "SameStep")
    step = envs.step
    envs.step = lambda actions: (*step(actions)[:4], {"action_mask": np.ones((num_envs, 4), np.int8)})
    return envs


def with_listed_info(num_envs):
    return gymnasium.wrappers.vector.DictInfoToList(cues(num_envs))
