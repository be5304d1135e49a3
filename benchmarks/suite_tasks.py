"""The tasks on which defaults are tuned and judged. The peer reads this file too, so it does not import Troupe."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

STEPS = {"ppo": 200_000, "dqn": 50_000, "sac": 15_000, "td3": 15_000, "iql": 10_000, "auto": 200_000}


@dataclass(frozen=True)
class Task:
    name: str
    env: str
    good: float | None  # the return that counts as a share of 1; None for that of the environment's own `rule`
    is_discrete: bool
    env_args: dict[str, Any] = field(default_factory=dict)

    @property
    def opening(self) -> dict[str, Any]:
        """The settings that open it. MiniGrid's mission is text, which no network reads."""
        keys = ["direction", "image"] if self.env.startswith("MiniGrid") else []
        return {"env_args": self.env_args, "observation_keys": keys}


def in_other_units(task: str, reward_factor: float) -> gymnasium.Env:
    """Multiplies each entry of the observation by a factor from 0.01 to 1,000, and adds an offset."""
    env, random = gymnasium.make(task), np.random.default_rng(0)
    shape = env.observation_space.shape
    factors = random.permutation(np.logspace(-2, 3, *shape))
    offsets = factors * random.uniform(-100, 100, shape)
    space = gymnasium.spaces.Box(-np.inf, np.inf, shape)
    env = wrappers.TransformObservation(env, lambda seen: np.float32(seen * factors + offsets), space)
    return wrappers.TransformReward(env, lambda reward: reward * reward_factor)


def _rescaled(task: str, good: float, is_discrete: bool, reward_factor: float) -> Task:
    arguments = {"task": task, "reward_factor": reward_factor}
    return Task(f"{task} in other units", "suite_tasks:in_other_units", good * reward_factor, is_discrete, arguments)


def _named(env: str, good: float | None, is_discrete: bool) -> Task:
    return Task(env.rpartition("/")[2].rpartition(":")[2], env, good, is_discrete)


TUNING = [
    _rescaled("CartPole-v1", 475, True, 300),
    _named("MountainCar-v0", -110, True),
    _named("LunarLander-v3", 200, True),
    _named("Taxi-v4", 8, True),
    _named("gymnax/Breakout-MinAtar", 10, True),
    _named("MiniGrid-Empty-Random-6x6-v0", 0.95, True),
    _named("industry:Inventory", None, True),
    _rescaled("Pendulum-v1", -150, False, 0.002),
    _named("InvertedDoublePendulum-v5", 9100, False),
    _named("Reacher-v5", -3.75, False),
    _named("Hopper-v5", 2383, False),
    _named("dm_control/cartpole-swingup", 850, False),
    _named("lane-keeping-v0", 190, False),
    _named("industry:Battery", None, False),
]
HELD_OUT = [
    _rescaled("Acrobot-v1", -100, True, 0.01),
    _named("FrozenLake-v1", 0.7, True),
    _named("MiniGrid-DoorKey-5x5-v0", 0.95, True),
    _rescaled("InvertedPendulum-v5", 950, False, 50),
    _named("LunarLanderContinuous-v3", 200, False),
    _named("HalfCheetah-v5", 1443, False),
    _named("industry:Thermostat", None, False),
]


def suits(agent: str, task: Task) -> bool:
    return {"dqn": task.is_discrete, "sac": not task.is_discrete, "td3": not task.is_discrete}.get(agent, True)
