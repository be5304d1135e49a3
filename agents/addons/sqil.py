"""SQIL fills half of each batch with an expert's steps, which pay 1, while the agent's own pay 0 (Reddy et al., 2020).

An expert's termination pays what going on for ever would, or the agent would learn to avoid the expert's goal.
Noise is added to the expert's steps and the agent's. Without it, the critic would memorise the expert's few steps.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ...configs import setting
from ...environments import EnvironmentSpec
from ...learners import LossInputs, Prepared
from ...replay import Transition, Transitions
from ...runtime import TroupeError
from ..agent import Agent
from .expert import EXPERT, blur, with_expert

_LONGEST_HORIZON = 200.0


@dataclass(frozen=True)
class SQILSettings:
    noise: float = setting(0.2, "Noise on continuous values, in the expert's standard deviations.", at_least=0)


def sqil(agent: Agent, settings: SQILSettings, spec: EnvironmentSpec) -> Agent:
    """Replaces the environment's rewards. Replay is sampled evenly, since the expert's rows have no priorities."""
    if not isinstance(agent.table.items, Transitions) or agent.table.sampling.pace.consumes:
        raise TroupeError("sqil is for agents that replay transitions, such as dqn, or sac without a core. Try gail.")
    if agent.side_tables:
        raise TroupeError("sqil fills half of each batch itself, so its agent can have no side tables.")
    agent = with_expert(agent, agent.schedule.batch_size * agent.config.accumulate, "sqil")
    prepare = functools.partial(mix_in_the_expert, noise=settings.noise)
    return dataclasses.replace(agent, table=agent.table.sampled_evenly()).extend(prepare=prepare)


def mix_in_the_expert(step: LossInputs[Transition], config: Any, networks: Any, noise: float) -> Prepared:
    """Takes every second row from the expert."""
    batch, shown = step.batch, step.batches[EXPERT]
    horizon = 1 / jnp.maximum(1 - config.discount, 1 / _LONGEST_HORIZON)
    own = batch._replace(reward=batch.reward - step.raw_batch.reward)  # Only the bonuses of other add-ons are left.
    shown = shown._replace(
        reward=jnp.where(shown.discount == 0, horizon, 1.0), discount=config.discount * shown.discount
    )
    fields = ("observation", "action", "reward", "discount", "next_observation")
    mixed = {
        name: jax.tree.map(
            lambda rows, others: jnp.asarray(rows).at[1::2].set(others[1::2]), getattr(own, name), getattr(shown, name)
        )
        for name in fields
    }
    # A step's observation and its next one move alike, so that the change between them stays as it was.
    seen, taken = blur((shown.observation, shown.action), len(batch.reward), noise, step.key)
    for name, shift in {"observation": seen, "action": taken, "next_observation": seen}.items():
        mixed[name] = jax.tree.map(jnp.add, mixed[name], shift)
    return Prepared(own._replace(**mixed))
