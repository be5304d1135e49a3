"""Makes a batch of fixed shape from members' steps, whose number varies.

No loss knows of padding, so a batch holds real steps alone: some stand in it twice, where others are lacking.
If every member acted at every step, the batch is those steps, each once and in order.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...replay.adders import cut_items
from ...replay.items import Item, Sequences, Trajectory, Transitions, select
from .steps import MemberSteps
from .team import merged, moved


class Packed(NamedTuple):
    items: Item
    rows: jax.Array  # the row of the members' steps in which each item starts
    could_start: jax.Array  # for each row: whether it had an item to give


def pack_transitions(members: MemberSteps, spec: Transitions, count: int, key: jax.Array) -> Packed:
    """Starts a transition at each row's first step, if that is real. So each step starts one in one item of replay."""
    places, totals = _real_first(members.is_real)
    could_start, later = members.is_real[:, 0], jnp.arange(spec.n_step)
    rows = _chosen(could_start, count, key)
    steps = select(merged(members.steps._replace(state=())), places[rows, : spec.n_step])
    steps = steps._replace(last=steps.last | (later >= totals[rows, None] - 1))
    steps = _with_seams(steps, jnp.zeros_like(steps.last))
    return Packed(cut_items(moved(steps, 1, 0), spec), rows, could_start)


def pack_sequences(members: MemberSteps, spec: Sequences, key: jax.Array) -> Packed:
    """Makes a sequence of each row. A row with too many steps gives a random run of them.

    A row with too few ends as at a time limit, and borrowed steps fill the rest. If the agent is recurrent, those must
    start an episode, since only a sequence's first step has its state.
    """
    steps, is_real = members
    (count, _), length = is_real.shape, spec.length
    places, totals = _real_first(is_real)
    for_runs, for_fillers, for_rows = jax.random.split(key, 3)
    spare = jnp.maximum(totals - length, 0)[:, None]
    times = jnp.arange(length) + jax.random.randint(for_runs, (count, 1), 0, spare + 1)
    own = jnp.take_along_axis(places, times, axis=1, mode="clip")

    may_start = is_real & steps.first if jax.tree.leaves(steps.state) else is_real
    (fillers,), (filler_count,) = _real_first((is_real & (may_start.cumsum(axis=1) > 0)).reshape(1, -1))
    is_start = may_start.ravel()[fillers] & (jnp.arange(len(fillers)) < filler_count)
    (starts,), (start_count,) = _real_first(is_start[None])
    start = starts[jax.random.randint(for_fillers, (count, 1), 0, jnp.maximum(start_count, 1))]
    borrowed = fillers[(start + times - totals[:, None]) % jnp.maximum(filler_count, 1)]

    could_start = (totals >= length) | ((totals > 0) & (filler_count > 0))
    rows = _chosen(could_start, count, for_rows)
    chosen = jnp.where(times < totals[:, None], own, borrowed)[rows]
    order = (is_real.cumsum(axis=1) + 2 * is_real.shape[1] * jnp.arange(count)[:, None]).ravel()[chosen]
    is_seam = jnp.roll(order, -1, 1) != order + 1
    sequences = _with_seams(select(merged(steps._replace(state=(), version=())), chosen), is_seam)
    state, version = select(merged((steps.state, steps.version)), chosen[:, 0])
    return Packed(with_clipped_rewards(sequences, spec)._replace(state=state, version=version), rows, could_start)


def with_clipped_rewards(steps: Trajectory, spec: Sequences) -> Trajectory:
    bound = spec.reward_clip
    return steps if bound is None else steps._replace(reward=steps.reward.clip(-bound, bound))


def window_for(spec: Transitions | Sequences, movers: int) -> Sequences:
    """Returns the run of a game's steps that holds one of the agent's items. A round of turns has `movers` steps."""
    if isinstance(spec, Transitions):
        return Sequences((spec.n_step - 1) * movers + 1, 1)
    return dataclasses.replace(spec, length=spec.length * movers, period=spec.period * movers, reward_clip=None)


def _real_first(is_real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns for each row the flat places of its real steps, in order and followed by padding, and their number."""
    (count, length), rank = is_real.shape, is_real.cumsum(axis=1)
    flat = jnp.arange(count * length).reshape(count, length)
    places = flat.at[jnp.arange(count)[:, None], jnp.where(is_real, rank - 1, length)].set(flat, mode="drop")
    return places, rank[:, -1]


def _chosen(is_usable: jax.Array, count: int, key: jax.Array) -> jax.Array:
    """Draws `count` usable rows, each about equally often. If all can keep their place, they do."""
    order = jnp.argsort(jnp.where(is_usable, jax.random.uniform(key, is_usable.shape), 2.0))
    usable = jnp.maximum(is_usable.sum(), 1)
    if count != len(is_usable):
        return order[jnp.arange(count) % usable]
    return jnp.where(is_usable, jnp.arange(count), order[(~is_usable).cumsum() % usable])


def _with_seams(steps: Trajectory, is_seam: jax.Array) -> Trajectory:
    """Cuts an episode wherever the next step in the sequence is not its own."""
    is_inside = jnp.arange(steps.last.shape[1]) < steps.last.shape[1] - 1
    last = steps.last | (is_inside & (is_seam | jnp.roll(steps.first, -1, axis=1)))
    return steps._replace(last=last, first=steps.first | jnp.roll(last & is_inside, 1, axis=1))
