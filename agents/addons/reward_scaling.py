"""`normalize_rewards` has PPO, IMPALA and V-MPO divide rewards by the running deviation of discounted returns.

The returns are summed in the learner, because they include the bonuses of `prepare` steps, which no actor knows.
A sequence takes up the sum where its environment's sequence before it stopped. Items name no environment, and those of
several actors arrive in any order, so that sequence is found by the observation at which the two meet.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...configs import ActorCriticConfig
from ...configs.hyperparameters import may_differ
from ...environments.specs.spaces import Nest
from ...learners import Group, LossInputs, Prepared
from ...networks import Statistics
from ...replay import Trajectory
from ..agent import Agent

_HASH_BITS = 20  # a float32 holds these exactly
_ENDS_FOR_EACH_ENVIRONMENT = 64  # other actors' sequences come in between
_MOST_ENDS = 4096
_LARGEST_SCALED_REWARD = 10.0
_LARGEST_COUNTED_REWARD = 100.0  # in scales; one huge reward would otherwise squash all others for ever


def with_scaled_rewards(agent: Agent) -> Agent:
    """Scales the rewards before the agent's `prepare` steps. The agent applies this, so bonuses are scaled too."""
    config, groups = agent.config, dict(agent.groups)
    if config.normalize_rewards:
        groups["returns"] = Group(lambda _: Statistics.start())
        groups["sequence_ends"] = Group(lambda _: SequenceEnds.start(config.num_envs), optional=True)
    return dataclasses.replace(agent.extend(prepare=scale_rewards), groups=groups)


def scale_rewards(step: LossInputs[Trajectory], config: ActorCriticConfig, networks: Any) -> Prepared:
    """Adds the reward for entropy, and then scales all rewards, as far as the config asks."""
    batch = step.batch
    if may_differ(config.entropy_reward, 0):
        batch = batch._replace(reward=batch.reward - config.entropy_reward * batch.extras["log_prob"])
    if not config.normalize_rewards:
        return Prepared(batch)
    # Normalised observations would not meet, since the statistics move between two sequences.
    raw = step.raw_batch if step.raw_batch is not None and step.raw_batch.size == batch.size else batch
    before = step.params["returns"]
    has_scale = (before.weight > 0) & (before.variance > 0)
    limit = jnp.where(has_scale, _LARGEST_COUNTED_REWARD * scale_of(before, config.min_return_std), jnp.inf)
    joinable = batch._replace(
        observation=raw.observation, reward=jnp.clip(batch.reward, -limit, limit), next_observation=raw.next_observation
    )
    period = getattr(config, "sequence_period", None) or batch.reward.shape[1]
    sums, ends = running_returns(
        joinable, step.params["sequence_ends"], config.discount, config.num_envs, period, step.axis_name
    )
    returns = before.update(sums, step.axis_name)
    scale = scale_of(returns, config.min_return_std)

    def scaled(batch: Any) -> Any:
        return batch._replace(reward=jnp.clip(batch.reward / scale, -_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD))

    metrics = {"return_mean": returns.mean, "return_std": returns.std, "reward_scale": scale}
    metrics["reward_clipped_share"] = (jnp.abs(batch.reward) > _LARGEST_SCALED_REWARD * scale).mean()
    batches = {name: scaled(each) for name, each in step.batches.items()}
    return Prepared(scaled(batch), {"returns": returns, "sequence_ends": ends}, metrics, batches=batches)


def scale_of(returns: Statistics, least: float = 0.0) -> jax.Array:
    """Returns the deviation. While every return has been the same, it goes by their size, and is 1 if that is 0."""
    scale = jnp.maximum(jnp.sqrt(returns.variance), jnp.maximum(jnp.abs(returns.mean) / 100, least))
    return jnp.where(scale > 0, scale, 1.0)


class SequenceEnds(NamedTuple):
    """Where the latest sequences stopped, oldest first."""

    observation_hash: jax.Array
    running_return: jax.Array

    @classmethod
    def start(cls, num_envs: int) -> "SequenceEnds":
        zeros = jnp.zeros(max(num_envs, min(_ENDS_FOR_EACH_ENVIRONMENT * num_envs, _MOST_ENDS)))
        return cls(zeros, zeros)


def running_returns(
    batch: Trajectory, ends: SequenceEnds, discount: float, num_envs: int, period: int, axis_name: str | None = None
) -> tuple[jax.Array, SequenceEnds]:
    """Returns the sums [B, T], and the ends for the next batch. Sequences start `period` steps apart."""

    def add(before: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reward, first = step
        after = (discount * before * ~first).at[0].add(reward)
        return after, after

    # A sum is `own + share * start`, where `start` is the sum before the sequence.
    zero_and_one = jnp.stack([jnp.zeros(batch.size), jnp.ones(batch.size)])
    own, share = jax.lax.scan(add, zero_and_one, (batch.reward.T, batch.first.T))[1].transpose(1, 2, 0)
    seams = (
        _hash(batch.observation, 0),
        _hash(batch.next_observation, period - 1),
        own[:, period - 1],
        share[:, period - 1],
    )
    if axis_name:
        seams = tuple(jax.lax.all_gather(jnp.stack(seams), axis_name, axis=1, tiled=True))
    start, ends = _join(ends, *seams, num_envs)
    if axis_name:
        start = start.reshape(-1, batch.size)[jax.lax.axis_index(axis_name)]
    return own + share * start[:, None], ends


def _join(
    ends: SequenceEnds, first_hash: jax.Array, last_hash: jax.Array, own: jax.Array, share: jax.Array, num_envs: int
) -> tuple[jax.Array, SequenceEnds]:
    """Returns the sum before each sequence, and the latest ends."""
    kept, count = len(ends.running_return), len(own)
    hashes = jnp.concatenate([jnp.round(ends.observation_hash), last_hash])  # rounded: devices average their copies
    # Where observations do not tell, the order does: one actor sends its environments' sequences in turn.
    age = kept + jnp.arange(count)[:, None] - jnp.arange(kept + count)
    distance = jnp.abs(age - num_envs) + (kept + count) * ((hashes != first_hash[:, None]) + 2 * (age <= 0))
    before = distance.argmin(axis=1)

    # A batch may hold a whole chain of one environment's sequences. Each turn follows twice as many links.
    totals, shares = jnp.concatenate([ends.running_return, own]), jnp.pad(share, (kept, 0))
    links = jnp.pad(before, (kept, 0))

    def follow(_: int, chains: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        totals, shares, links = chains
        return totals + shares * totals[links], shares * shares[links], links[links]

    totals, _, _ = jax.lax.fori_loop(0, count.bit_length(), follow, (totals, shares, links))
    return totals[before], SequenceEnds(hashes[-kept:], totals[-kept:])


def _hash(observations: Nest, time: int) -> jax.Array:
    """Hashes each sequence's observation at one step."""
    leaves = jax.tree.leaves(observations)
    rows = jnp.concatenate([leaf[:, time].reshape(len(leaf), -1).astype(jnp.float32) for leaf in leaves], axis=1)
    bits = rows.view(jnp.uint32)
    factors = np.random.default_rng(0).integers(2**32, size=rows.shape[1], dtype=np.uint32) | 1
    return (((bits ^ bits >> 16) * factors).sum(axis=1) >> (32 - _HASH_BITS)).astype(jnp.float32)
