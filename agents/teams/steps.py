"""Extracts each member's own steps from sequences of a game's steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...environments.specs.game import REWARDS, STATUS, Status
from ...replay.items import INFO, Trajectory, has_info, with_info
from .acting import Move, TeamState
from .team import Team, merged, moved, of_member, stacked


class MemberSteps(NamedTuple):
    """Every array starts with [members × B, T], and a step stands where the game's step that completed it does."""

    steps: Trajectory  # `state` is the one before the step, wherever a sequence can start
    is_real: jax.Array  # Elsewhere the member was absent, or had yet to see what its move led to


def member_steps(batch: Trajectory, team: Team) -> MemberSteps:
    """Returns each member's steps. A step runs from the member's move to its next, with the rewards between."""
    status, paid = (team.columns(batch.next_observation[key]) for key in (STATUS, REWARDS))
    has_ended = (status >= Status.TERMINATED) | batch.last  # The game's ending is every member's.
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
    """Returns a zero-sum game of turns as a search sees it, in arrays that start with [B, T].

    Each step is one move of one player, and leads to the observation of whoever is to move next. Where that is the
    opponent, the discount is negative, since the opponent's gain is the mover's loss.
    """
    mover = (team.columns(batch.observation[STATUS]) == Status.ACTS).argmax(axis=0)
    acts_next = team.columns(batch.next_observation[STATUS]) == Status.ACTS
    follower = jnp.where(acts_next.any(axis=0), acts_next.argmax(axis=0), mover)
    move: Move = of_member(_latest_moves(batch, team), mover)
    steps = batch._replace(
        observation=move.observation,
        action=move.action,
        reward=of_member(team.columns(batch.next_observation[REWARDS]), mover),
        discount=jnp.where(follower == mover, batch.discount, -batch.discount),
        next_observation=of_member(team.observe(batch.next_observation, rank=2), follower),
        extras=move.extras,
        state=move.state,
        version=jnp.broadcast_to(batch.version[:, None], mover.shape),
    )
    return MemberSteps(steps, move.is_open)


def _latest_moves(batch: Trajectory, team: Team) -> Move:
    """Returns each member's latest move at each of the game's steps, in arrays that start with [members, B, T]."""
    kept = moved(batch.extras[team.name], 2, 0)
    if team.game.takes_turns:
        return kept
    start: TeamState = moved(batch.state[team.name], 1, 0)
    status, paid = (team.columns(batch.observation[key]) for key in (STATUS, REWARDS))
    # A state stays as it is while its member waits, so the first is also the one before a late first move.
    state = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[:, :, None], paid.shape + leaf.shape[2:]), start.state)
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

    return moved(jax.lax.scan(advance, start.move, moved((made, status, paid, batch.first[None]), 2, 0))[1], 0, 2)
