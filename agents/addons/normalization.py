"""`normalize_observations` keeps running statistics in a group, which travels with the policy's parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...actors import PolicyInputs
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, LossInputs, Prepared
from ...networks.statistics import (
    normalize_observation,
    observation_statistics,
    statistics_in,
    update_observation_statistics,
)
from ...runtime.errors import TroupeError
from ..agent import Agent

STATISTICS = "statistics"


def with_normalized_observations(agent: Agent, spec: EnvironmentSpec) -> Agent:
    """Puts the statistics in front of the agent's policy, its `prepare` steps and its losses."""
    config, policy = agent.config, agent.policy
    if not config.normalize_observations:
        if config.per_pixel_statistics:
            raise TroupeError(
                "per_pixel_statistics extends normalize_observations, which is off. Set both, or neither."
            )
        return agent
    if STATISTICS in agent.groups:
        raise TroupeError(f"normalize_observations needs the name '{STATISTICS}' for its group. Rename the other.")
    return dataclasses.replace(
        agent.extend(prepare=normalize_observations),
        groups={**agent.groups, STATISTICS: Group(lambda _: observation_statistics(spec, config.per_pixel_statistics))},
        policy=dataclasses.replace(
            policy, act=functools.partial(_act, policy.act), groups=[*policy.groups, STATISTICS]
        ),
    )


def normalize_observations(step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
    """Normalises a batch by the statistics that its actors had, and only then lets it update them.

    The very first batch finds none, so it is normalised by its own: no update ever sees raw observations.
    """
    old = step.params[STATISTICS]
    new = update_observation_statistics(old, step.batch.observation, step.axis_name)
    is_first = jnp.array([part.weight == 0 for part in statistics_in(old)], bool).any()
    used = jax.tree.map(functools.partial(jnp.where, is_first), new, old)
    normalize = functools.partial(normalize_observation, used, epsilon=config.observation_epsilon)

    def normalized(batch: Any) -> Any:
        return batch._replace(
            observation=normalize(batch.observation), next_observation=normalize(batch.next_observation)
        )

    metrics = {}
    if parts := statistics_in(new):
        metrics["observation_mean"] = jnp.concatenate([part.mean.ravel() for part in parts]).mean()
        metrics["observation_std"] = jnp.concatenate([part.std.ravel() for part in parts]).mean()
    batches = {name: normalized(batch) for name, batch in step.batches.items()}
    return Prepared(normalized(step.batch), {STATISTICS: new}, metrics, batches=batches)


def _act(act: Callable[..., Any], step: PolicyInputs, config: Any, networks: Any) -> Any:
    normalize = functools.partial(normalize_observation, step.params[STATISTICS], epsilon=config.observation_epsilon)
    planning = step.planning and step.planning.changing(
        lambda ply: ply._replace(observation=normalize(ply.observation))
    )
    return act(dataclasses.replace(step, observation=normalize(step.observation), planning=planning), config, networks)
