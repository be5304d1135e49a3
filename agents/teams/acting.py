"""Runs an agent's policy for a whole team, with a row for each member, and keeps a pool of opponents for self-play."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...actors import Decision, PolicyInputs
from ...actors.policy import as_decision
from ...environments.specs.game import REWARDS, STATUS, Status
from ...environments.specs.spaces import Nest
from ...learners import Group
from ...replay.items import select
from ..agent import Agent
from .team import Team, merged, moved, of_member, parted, stacked, where

OPPONENTS = "opponents"


class Move(NamedTuple):
    """Holds a member's latest move. Its step is complete when the member is to move again, or has ended."""

    observation: Nest
    action: Nest
    extras: Any
    state: Any  # before the move
    first: Any
    reward: Any  # since the move
    is_open: Any  # The move is the learner's own, and its step is not yet complete.

    def followed_by(self, made: "Move", status: jax.Array, paid: jax.Array) -> "Move":
        """Returns `made` for the members that act. The others keep this move, and add what they were `paid` to it."""
        kept = self._replace(reward=self.reward + paid, is_open=self.is_open & (status < Status.TERMINATED))
        return where(status == Status.ACTS, made, kept)


class TeamState(NamedTuple):
    """Holds a team's recurrent state. Every array has an entry for each member, after any axis for environments."""

    state: Any
    has_acted: Any  # in its present episode
    is_opponent: Any  # An earlier policy plays it in this game.
    move: Any  # None in a game whose agents never wait


def decide(agent: Agent, step: PolicyInputs) -> Decision:
    return as_decision(agent.policy.act(step, agent.config, agent.networks))


def initial_team_state(team: Team, agent: Agent) -> TeamState:
    spec, start, no = team.spec, _start(agent), np.False_

    def extras_of_a_decision(key: jax.Array, observation: Nest, state: Any) -> Any:
        params, zero = {name: agent.groups[name].init(key) for name in agent.policy.groups}, jnp.zeros(())
        return decide(agent, PolicyInputs(params, observation, state, key, zero, zero, zero[None], False)).extras

    move = None
    if team.has_waits:
        inputs = jax.eval_shape(jax.random.key, 0), spec.blank_observation(1), select(start, None)
        shapes = jax.eval_shape(extras_of_a_decision, *inputs)
        extras = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), shapes)
        move = Move(spec.blank_observation(), spec.blank_action(), extras, start, no, np.float32(0), no)
    return jax.tree.map(lambda leaf: np.stack([leaf] * team.size), TeamState(start, no, no, move))


def act_as_team(team: Team, agent: Agent, step: PolicyInputs, pool: Any = None) -> Decision:
    """Returns each member's action, the extras from which `steps.py` makes their steps, and the next `TeamState`."""
    before: TeamState = moved(step.state, 1, 0)  # Members come first here, and environments in what actors hold.
    status, seen = team.columns(step.observation[STATUS]), team.observe(step.observation, rank=1)
    acts, has_acted = status == Status.ACTS, before.has_acted & (status < Status.TERMINATED)
    state = where(has_acted, before.state, select(_start(agent), (None, None)))
    is_opponent = before.is_opponent
    if team.game.takes_turns:  # Only one member can be to move, so a game needs one row. All members get its decision.
        mover = acts.argmax(axis=0)
        rows = dataclasses.replace(step, observation=of_member(seen, mover), state=of_member(state, mover))
        decision = decide(agent, rows)
        if pool and not step.evaluating:
            is_opponent = _seat_opponents(step.key, before)
            decision = where(of_member(is_opponent, mover), _decide_as_opponents(agent, rows, pool), decision)
    else:
        rank = jnp.tile(step.rank, team.size)
        decision = decide(agent, dataclasses.replace(step, observation=merged(seen), state=merged(state), rank=rank))
    decision = decision._replace(extras=()) if step.evaluating else decision
    decision = stacked([decision] * team.size) if team.game.takes_turns else parted(decision, team.size)

    extras, move = {"extras": decision.extras, "first": ~has_acted}, before.move
    if move and not step.evaluating:
        made = Move(seen, decision.action, decision.extras, state, ~has_acted, jnp.zeros(acts.shape), ~is_opponent)
        move = move.followed_by(made, status, team.columns(step.observation[REWARDS]))
        extras = move if team.game.takes_turns else extras
    after = TeamState(where(acts, decision.state, state), has_acted | acts, is_opponent, move)
    actions = {name: select(decision.action, place) for place, name in enumerate(team.agents)}
    return Decision(actions, moved(extras, 0, 1), moved(after, 0, 1))


def pool_group(agent: Agent, count: int) -> Group:
    """Returns a pool of earlier policies as a group of parameters, so that it is saved and sent like any other."""

    def init(key: jax.Array) -> dict[str, Any]:
        one = {name: agent.groups[name].init(key) for name in agent.policy.groups}
        return {"selves": stacked([one] * count), "copies": jnp.int32(0), "period": jnp.int32(-1)}

    return Group(init)


def refreshed(pool: Mapping[str, Any], params: Mapping[str, Any], progress: jax.Array, period: float) -> dict[str, Any]:
    """Replaces the pool's oldest policy with the present one in each new period. The first copy fills the pool."""
    now, count = jnp.floor(progress / period).astype(jnp.int32), len(jax.tree.leaves(pool["selves"])[0])
    is_due = now != pool["period"]
    is_replaced = is_due & ((pool["copies"] == 0) | (jnp.arange(count) == pool["copies"] % count))
    selves = where(is_replaced, {name: params[name] for name in pool["selves"]}, pool["selves"])
    return {"selves": selves, "copies": pool["copies"] + is_due, "period": now}


def _seat_opponents(key: jax.Array, before: TeamState) -> jax.Array:
    """Leaves the learner only one seat in half of the games. A game's seats are drawn before its first move."""
    size, count = before.has_acted.shape
    draw = jax.random.randint(jax.random.fold_in(key, 2**20), (count,), 0, 2 * size)
    seated = (draw < size) & (draw != jnp.arange(size)[:, None])
    return jnp.where(before.has_acted.any(axis=0), before.is_opponent, seated)


def _decide_as_opponents(agent: Agent, step: PolicyInputs, pool: Mapping[str, Any]) -> Decision:
    """Gives each of the pool's policies an equal share of the rows."""
    count, rows = len(jax.tree.leaves(pool["selves"])[0]), len(step.rank)
    shares = (jnp.arange(count * -(-rows // count)) % rows).reshape(count, -1)

    def decide_as(params: Any, key: jax.Array, share: jax.Array) -> Decision:
        planning = step.planning and step.planning._replace(state=select(step.planning.state, share))
        own = select({"observation": step.observation, "state": step.state, "rank": jnp.asarray(step.rank)}, share)
        return decide(agent, dataclasses.replace(step, params=params, key=key, planning=planning, **own))

    return select(merged(jax.vmap(decide_as)(pool["selves"], jax.random.split(step.key, count), shares)), slice(rows))


def _start(agent: Agent) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), agent.policy.initial_state)
