"""`normalize_observations`: running statistics, in a group of their own that travels with the policy's parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...actors import PolicyInputs
from ...learners import LossInputs, Prepared
from ...learners.checks import checked_prepared
from ...learners.recipe import merge_metrics
from ...networks.statistics import (
    normalize_observation,
    statistics_in,
    update_observation_statistics,
)
from ...replay import Trajectory, Transition

STATISTICS = "statistics"


@dataclasses.dataclass(frozen=True)
class _NormalizedInputs(LossInputs[Any]):
    """Its type tells a later `prepare` step not to normalise the batch again."""

    raw: Any = None  # the batch before


def with_raw_observations(step: LossInputs[Any]) -> Any:
    """The step's batch, with its observations as they were before anything normalised them."""
    raw = step.raw if isinstance(step, _NormalizedInputs) and step.raw.size == step.batch.size else step.batch
    return step.batch._replace(observation=raw.observation, next_observation=raw.next_observation)


def normalize_observations(step: LossInputs[Any]) -> Prepared:
    """Normalise a batch by the statistics that its actors had, and only then let it update them.

    The very first batch finds none, so it is normalised by its own: no update ever sees raw observations.
    """
    if isinstance(step, _NormalizedInputs):
        return Prepared(step.batch)
    batch, old = step.batch, step.params[STATISTICS]
    new = update_observation_statistics(old, batch.observation, step.axis_name)
    used = jax.tree.map(functools.partial(jnp.where, is_first_batch(step)), new, old)
    batch = batch._replace(
        observation=normalize_observation(used, batch.observation),
        next_observation=normalize_observation(used, batch.next_observation),
    )
    metrics = {}
    if parts := statistics_in(new):
        metrics["observation_mean"] = jnp.concatenate([part.mean.ravel() for part in parts]).mean()
        metrics["observation_std"] = jnp.concatenate([part.std.ravel() for part in parts]).mean()
    return Prepared(batch, {STATISTICS: new}, metrics)


def is_first_batch(step: LossInputs[Any]) -> jax.Array:
    """Whether the statistics have yet to see an observation."""
    return jnp.array([part.weight == 0 for part in statistics_in(step.params[STATISTICS])], bool).any()


def normalizing_act(act: Callable[..., Any]) -> Callable[..., Any]:
    """`act`, on normalised observations."""
    return functools.partial(_act, act)


def normalizing_prepare(prepare: Callable[..., Prepared] | None) -> Callable[..., Prepared]:
    """`prepare`, on a normalised batch."""
    return functools.partial(_prepare, prepare)


def _act(act: Callable[..., Any], step: PolicyInputs, config: Any, networks: Any) -> Any:
    observation = normalize_observation(step.params[STATISTICS], step.observation)
    return act(dataclasses.replace(step, observation=observation), config, networks)


def _prepare(
    prepare: Callable[..., Prepared] | None, step: LossInputs[Transition | Trajectory], config: Any, networks: Any
) -> Prepared:
    normalized = normalize_observations(step)
    if prepare is None:
        return normalized
    step = _NormalizedInputs(**vars(step) | {"batch": normalized.batch, "raw": with_raw_observations(step)})
    own = checked_prepared(prepare(step, config, networks), prepare)
    return Prepared(own.batch, {**normalized.params, **own.params}, merge_metrics(normalized.metrics, own.metrics))
