"""Each member's own steps, from sequences of a game's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...environments.specs.game import REWARDS, STATUS, Status
from ...replay.items import INFO, Trajectory, has_info, with_info
from .acting import Members, Move
from .team import Team, merged, stacked


class MemberSteps(NamedTuple):
    """Every array starts with [members × B, T], and a step stands where the game's step that completed it does."""

    steps: Trajectory  # `state` is the one before the step, wherever a sequence can start
    is_real: jax.Array  # elsewhere the member was absent, or had yet to see what its move led to


def member_steps(batch: Trajectory, team: Team) -> MemberSteps:
    """Return each member's steps. A step runs from the member's move to its next, with the rewards between."""
    status, paid = (team.columns(batch.next_observation[key]) for key in (STATUS, REWARDS))
    has_ended = (status >= Status.TERMINATED) | batch.last  # the game's ending is every member's
    move = _latest_moves(batch, team)
    info = batch.extras[INFO] if has_info(batch.extras) else {}
    steps = Trajectory(
        observation=move.observation,
        action=move.action,
        reward=move.reward + paid,
        discount=batch.discount * (status != Status.TERMINATED),
        first=move.first,
        last=has_ended,
        next_observation=team.observe(batch.next_observation, rank=2),
        extras=with_info(move.extras, {key: jnp.broadcast_to(each, paid.shape) for key, each in info.items()}),
        state=move.state,
        version=jnp.broadcast_to(batch.version[:, None], paid.shape),
    )
    return merged(MemberSteps(steps, move.is_open & (has_ended | (status == Status.ACTS))))


def ply_steps(batch: Trajectory, team: Team) -> MemberSteps:
    """Return a zero-sum game of turns as a search sees it, in arrays that start with [B, T].

    Each step is one move of one player, and leads to the observation of whoever is to move next. Where that is the
    opponent, the discount is negative, since the opponent's gain is the mover's loss.
    """
    acts, acts_next = (
        team.columns(each[STATUS]) == Status.ACTS for each in (batch.observation, batch.next_observation)
    )
    mover = acts.argmax(axis=0)
    follower = jnp.where(acts_next.any(axis=0), acts_next.argmax(axis=0), mover)

    def of_player(player: jax.Array, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[player, *jnp.indices(player.shape)], tree)

    move: Move = of_player(mover, _latest_moves(batch, team))
    steps = batch._replace(
        observation=move.observation,
        action=move.action,
        reward=of_player(mover, team.columns(batch.next_observation[REWARDS])),
        discount=jnp.where(follower == mover, batch.discount, -batch.discount),
        next_observation=of_player(follower, team.observe(batch.next_observation, rank=2)),
        extras=move.extras,
        state=move.state,
        version=jnp.broadcast_to(batch.version[:, None], mover.shape),
    )
    return MemberSteps(steps, move.is_open)


def _latest_moves(batch: Trajectory, team: Team) -> Move:
    """Return each member's latest move at each of the game's steps, in arrays that start with [members, B, T]."""
    kept = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0), batch.extras[team.name])
    if team.game.takes_turns:
        return kept
    start: Members = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch.state[team.name])
    status, paid = (team.columns(batch.observation[key]) for key in (STATUS, REWARDS))
    state = jax.tree.map(lambda leaf: _for_each_step(leaf, paid.shape[2]), start.state)
    action = stacked([batch.action[agent] for agent in team.agents])
    seen = team.observe(batch.observation, rank=2)
    made = Move(seen, action, kept["extras"], state, kept["first"], jnp.zeros_like(paid), status == Status.ACTS)
    if not team.has_waits:
        return made

    # Replay holds only the move that was open when the sequence began. The later ones follow as they did in acting.
    def advance(move: Move, step: tuple[Move, jax.Array, jax.Array, jax.Array]) -> tuple[Move, Move]:
        made, status, paid, is_new_game = step
        move = move._replace(is_open=move.is_open & ~is_new_game).followed_by(made, status, paid)
        return move, move

    by_time = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0), (made, status, paid, batch.first[None]))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 2), jax.lax.scan(advance, start.move, by_time)[1])


def _for_each_step(leaf: jax.Array, length: int) -> Any:
    """A state stays as it is while its agent waits, so this is also the one before a late first move."""
    return jnp.broadcast_to(leaf[:, :, None], (*leaf.shape[:2], length, *leaf.shape[2:]))
