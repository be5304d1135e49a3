"""Environments with goals, whose relabelled steps can be worked out by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces
from toys import box

from troupe.environments import PureStep
from troupe.learners import Loss


class Ladder(gymnasium.Env):
    """It climbs one rung a step, whatever the action. Rungs are numbered on across episodes, so no two are alike.

    The reward is lopsided, so that swapped goals show.
    """

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), box(1, low=0, high=1e6)))
    action_space = spaces.Discrete(2)

    def __init__(self, length=4, crashes=False):
        self.length, self.crashes, self.rung = length, crashes, 0

    def reset(self, *, seed=None, options=None):
        self.rung = (self.rung // 100 + 1) * 100
        self.top = self.rung + self.length
        return self.show(), {}

    def show(self):
        return {
            "achieved_goal": np.array([self.rung], np.float32),
            "desired_goal": np.array([self.top + 50], np.float32),
        }

    def step(self, action):
        self.rung += 1
        ended, shown = self.rung == self.top, self.show()
        reward = self.compute_reward(shown["achieved_goal"], shown["desired_goal"], info := {"toll": 0.25})
        return shown, reward, ended and self.crashes, ended and not self.crashes, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 10.0 if achieved_goal[0] == desired_goal[0] else float(achieved_goal[0] - desired_goal[0])


class EndingLadder(Ladder):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)  # as the mazes have it, wrong for a batch


class TollLadder(Ladder):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["toll"]


class Reach(gymnasium.Env):
    """A point must stop within 0.15 of its goal. Random play all but never does."""

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), box(2, low=-2, high=2)))
    action_space = box(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.time = np.clip(self.place + 0.4 * action, -2, 2), self.time + 1
        reward = self.compute_reward(self.place, self.goal, {})
        shown = {"achieved_goal": self.place, "desired_goal": self.goal}
        return shown, reward, False, self.time == 10, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.15)


class BatchLadder(EndingLadder):
    """Its methods take only batches, with an array of dicts as info, as Stable-Baselines3 calls them."""

    metadata = {"batched_goals": True}

    def step(self, action):
        self.rung += 1
        shown, info = self.show(), {"toll": 0}
        reward = self.compute_reward(shown["achieved_goal"][None], shown["desired_goal"][None], np.array([info]))
        return shown, reward[0], False, self.rung == self.top, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        gap = (achieved_goal - desired_goal).sum(axis=1)
        return np.where(gap == 0, 10, gap) - [each["toll"] for each in info]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=1)


class ForgivingLadder(Ladder):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info.get("toll", 0)


class PricedLadder(Ladder):
    price, open_instances = 0, 0

    def __init__(self):
        super().__init__(length=7)
        self.is_open = True
        PricedLadder.open_instances += 1

    def set_price(self, price):
        assert self.is_open
        self.price = price

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(self.price)

    def close(self):
        PricedLadder.open_instances -= self.is_open
        self.is_open = False


class EdgeLadder(Ladder):
    """It is always just out of its goal's reach, and within it once rounded to float32."""

    def show(self):
        return {"achieved_goal": np.array([self.rung + 0.5 + 1e-9]), "desired_goal": np.array([float(self.rung)])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(abs(achieved_goal - desired_goal)[0] > 0.5)


class PureLadder:
    """In JAX, with no end of its own."""

    observation_space, action_space = Ladder.observation_space, Ladder.action_space

    def reset(self, key):
        return np.float32(0), self.show(np.float32(0))

    def show(self, rung):
        return {"achieved_goal": rung[None], "desired_goal": np.float32([50])}

    def step(self, key, rung, action):
        shown = self.show(rung + 1)
        return rung + 1, PureStep(shown, self.compute_reward(*shown.values(), {}), False, False)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal - desired_goal)[0]


def ladders(num_envs):
    return gymnasium.vector.AsyncVectorEnv([Ladder] * num_envs)


def raises_the_price(run, row):
    if not run.memory:
        run.call_environments("set_price", run.memory.setdefault("price", 3))


def reports_the_best_reward(step, config, networks, original):
    return original(step, config, networks) + Loss(0.0, {"best": step.batch.reward.max()})
