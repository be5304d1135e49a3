"""One task that can have every feature at once, for gymnasium and in JAX, and a user's parts to train on it."""

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from toys import box

from troupe.environments import PureStep
from troupe.learners import Loss

STEPS = 6


class _Task:
    """Walk along a line towards a beacon. With `masks`, standing still is forbidden at every other step."""

    def __init__(self, continuous=False, masks=False, nested=False, images=False, goals=False):
        self.continuous, self.masks = continuous, masks
        self.action_space = box(1, low=0.0, high=2.0) if continuous else spaces.Discrete(3)
        parts = {"observation": box(2, low=-2, high=2)}
        if nested:
            parts["clock"] = spaces.Dict(time=spaces.Discrete(STEPS + 1))
        if images:
            parts["image"] = box(8, 8, 1, low=0, high=255, dtype=np.uint8)
        if goals:
            parts |= dict.fromkeys(("achieved_goal", "desired_goal"), box(1, low=-2, high=2))
        if masks and not isinstance(self, gymnasium.Env):
            parts["action_mask"] = spaces.MultiBinary(3)
        self.parts = list(parts)
        self.observation_space = spaces.Dict(parts) if len(parts) > 1 else parts["observation"]

    def observe(self, xp, time, place, goal):
        parts = {
            "observation": xp.concatenate([place, goal * ("desired_goal" not in self.parts)]),
            "clock": {"time": time},
            "image": xp.full((8, 8, 1), 100 + 20 * time, xp.uint8),
            "achieved_goal": place,
            "desired_goal": goal,
            "action_mask": self.allowed(xp, time),
        }
        return {name: parts[name] for name in self.parts} if len(self.parts) > 1 else parts["observation"]

    def allowed(self, xp, time):
        return xp.array([1, time % 2 if self.masks else 1, 1], xp.int8)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal).sum(-1)


class Beacon(_Task, gymnasium.Env):
    """Its mask comes through `info`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, (self.place, self.goal) = 0, self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return self.observe(np, self.time, self.place, self.goal), self.report()

    def step(self, action):
        assert self.continuous or self.allowed(np, self.time)[action], "a forbidden action was chosen"
        self.time, self.place = self.time + 1, self.place + np.float32(0.1 * (action - 1))
        observation = self.observe(np, self.time, self.place, self.goal)
        return observation, self.compute_reward(self.place, self.goal, {}), False, self.time == STEPS, self.report()

    def report(self):
        return {"cost": 0.5} | ({"action_mask": self.allowed(np, self.time)} if self.masks else {})


class JaxBeacon(_Task):
    """A forbidden action pays NaN, which ends the run."""

    def reset(self, key):
        state = (0, *jax.random.uniform(key, (2, 1), minval=-1, maxval=1))
        return state, self.observe(jnp, *state)

    def step(self, key, state, action):
        time, place, goal = state
        is_allowed = self.continuous or self.allowed(jnp, time)[action]
        state = (time + 1, place + 0.1 * (action - 1), goal)
        reward = jnp.where(is_allowed, self.compute_reward(state[1], goal, {}), jnp.nan)
        return state, PureStep(self.observe(jnp, *state), reward, False, state[0] == STEPS, {"cost": 0.5})


def loss(step, config, networks, *, original, reads_info=False):
    mine = step.batch.info["cost"].mean() if reads_info else 1.0
    return original(step, config, networks) + Loss(0.0, {"mine": mine})


def torso(observation):
    parts = [leaf.reshape(len(leaf), -1).astype(jnp.float32) for leaf in jax.tree.leaves(observation)]
    return jnp.tanh(hk.Linear(8, name="mine")(jnp.concatenate(parts, axis=-1)))


def count_rows(run, row):
    run.memory["rows"] = run.memory.get("rows", 0) + 1
    return {"rows": run.memory["rows"]}
