"""The discounted return of each episode so far, from sequences that cut episodes anywhere.

A sequence takes up the sum where its environment's sequence before it stopped. Items name no environment, and those of
several actors arrive in any order, so that one is found by the observation at which the two meet.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.specs.spaces import Nest
from ..replay import Trajectory

_HASH_BITS = 20  # a float32 holds these exactly
_ENDS_FOR_EACH_ENVIRONMENT = 64  # other actors' sequences come in between
_MOST_ENDS = 4096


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
    """The sums [B, T], and the ends for the next batch. A sequence starts `period` steps after the one before it."""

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
        seams = jax.lax.all_gather(seams, axis_name, tiled=True)
    start, ends = _join(ends, *seams, num_envs)
    if axis_name:
        start = start.reshape(-1, batch.size)[jax.lax.axis_index(axis_name)]
    return own + share * start[:, None], ends


def _join(
    ends: SequenceEnds, first_hash: jax.Array, last_hash: jax.Array, own: jax.Array, share: jax.Array, num_envs: int
) -> tuple[jax.Array, SequenceEnds]:
    """The sum before each sequence, and the latest ends."""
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
    """Of each sequence's observation at one step."""
    leaves = jax.tree.leaves(observations)
    rows = jnp.concatenate([leaf[:, time].reshape(len(leaf), -1).astype(jnp.float32) for leaf in leaves], axis=1)
    bits = rows.view(jnp.uint32)
    factors = np.random.default_rng(0).integers(2**32, size=rows.shape[1], dtype=np.uint32) | 1
    return (((bits ^ bits >> 16) * factors).sum(axis=1) >> (32 - _HASH_BITS)).astype(jnp.float32)
