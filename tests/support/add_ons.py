"""Add-ons as a user would write them."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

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
