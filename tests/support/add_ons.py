"""Add-ons as a user would write them."""

import functools
from dataclasses import dataclass

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from toys import box

from troupe.configs import setting
from troupe.learners import BatchSource, Group, Loss, Objective
from troupe.replay import Transition
from troupe.runtime import TroupeError


@dataclass(frozen=True)
class HeadSettings:
    weight: float = setting(1.0, "Weight of the term.", at_least=0)
    most: float = setting(10.0, "The most that the weight may be.")

    def __post_init__(self):
        if self.weight > self.most:
            raise TroupeError("head_weight is above head_most.")


def head(agent, settings: HeadSettings, spec):
    """Adds a term to the first objective: its own loss once more, and the sum of a new group."""
    name, own = next(iter(agent.objectives.items()))

    def term(step, config, networks):
        again = Loss(0.0) + own.loss(step, config, networks)
        return settings.weight * (again.value + step.params["head"].sum())

    return agent.add_term(name, term, {"head": Group(lambda key: jax.random.normal(key, (2,)))})


def expert(agent, settings, spec):
    """Adds a dataset whose observations are all 1, and an objective that logs what it sees of it."""

    @functools.cache
    def load():
        seen = jax.tree.map(np.ones_like, spec.blank_observation(50))
        return Transition(seen, spec.blank_action(50), np.arange(50.0), np.ones(50), seen, (), np.zeros(50, np.int32))

    def loss(step, config, networks):
        batch = step.batches["expert"]
        metrics = {"rows": batch.size, "seen": jax.tree.leaves(batch.observation)[0].mean()}
        return Loss(jnp.square(step.params["judge"] - batch.reward).mean(), metrics)

    return agent.extend(
        groups={"judge": Group(lambda _: jnp.zeros(()))},
        objectives={"expert": Objective(loss, ["judge"])},
        datasets={"expert": BatchSource(load, batch_size=6)},
    )


class Everything(gymnasium.Env):
    """It has an image, goals and bounded actions, so that every add-on can work on it."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 1), np.uint8), achieved_goal=box(1), desired_goal=box(1)
    )
    action_space = box(1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show(), {}

    def show(self):
        goals = {"achieved_goal": np.array([self.time / 4], "f"), "desired_goal": np.ones(1, "f")}
        return {"image": np.full((8, 8, 1), 50 * self.time, np.uint8), **goals}

    def step(self, action):
        self.time += 1
        seen = self.show()
        return seen, self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}), False, self.time == 4, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) * 1.0
