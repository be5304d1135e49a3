"""A team's policy in a game: it runs its agent's on a row for each member, and remembers what a member's step needs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...actors import Decision, PolicyInputs
from ...actors.policy import Planning, as_decision
from ...environments.specs.game import REWARDS, STATUS, Status
from ...environments.specs.spaces import Nest
from ..agent import Agent
from .opponents import OPPONENTS, play_as_opponents
from .team import Team, merged, parted, where


class Move(NamedTuple):
    """An agent's latest move. Its step is complete when the agent is to move again, or has ended."""

    observation: Nest
    action: Nest
    extras: Any
    state: Any  # before it
    first: Any
    reward: Any  # since then
    is_open: Any  # the move is the learner's own, and its step is not yet complete

    def followed_by(self, made: "Move", status: jax.Array, paid: jax.Array) -> "Move":
        """Return `made` for the agents that act. The others keep this move, and add what they were `paid` to it."""
        kept = self._replace(reward=self.reward + paid, is_open=self.is_open & (status < Status.TERMINATED))
        return where(status == Status.ACTS, made, kept)


class Members(NamedTuple):
    """The policy's state in a game. Every array has an entry for each member, after any axis for environments."""

    state: Any
    has_acted: Any  # in its present episode
    is_opponent: Any  # an earlier self plays it in this game
    move: Any  # None in a game whose agents never wait


class TeamPolicy:
    def __init__(self, team: Team, agent: Agent, prefix: str, has_opponents: bool) -> None:
        self._team, self._agent, self._prefix, self._has_opponents = team, agent, prefix, has_opponents
        self._start = jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), agent.policy.initial_state)

    def initial_state(self, blank_extras: Any) -> Members:
        team, no = self._team, np.False_
        blanks = team.spec.blank_observation(), team.spec.blank_action(), blank_extras
        move = Move(*blanks, self._start, no, np.float32(0), no) if team.has_waits else None
        return jax.tree.map(lambda leaf: np.stack([leaf] * team.size), Members(self._start, no, no, move))

    def decide_for_rows(self, step: PolicyInputs) -> Decision:
        """The agent's own policy, with its own names for groups."""
        agent = self._agent
        return as_decision(agent.policy.act(step, agent.config, agent.networks))

    def act(self, step: PolicyInputs, planning: Planning | None) -> tuple[dict[str, Nest], Any, Members]:
        """Each member's action, the extras from which `steps.py` makes their steps, and the next state."""
        team, before = self._team, _swapped(step.state)
        status, seen = team.columns(step.observation[STATUS]), team.observe(step.observation, rank=1)
        acts, has_acted = status == Status.ACTS, before.has_acted & (status < Status.TERMINATED)
        state = where(has_acted, before.state, jax.tree.map(lambda leaf: leaf[None, None], self._start))
        is_opponent = self._seat_opponents(step, before) if self._has_opponents and not step.evaluating else None
        params = {name: step.params[self._prefix + name] for name in self._agent.policy.groups}
        own = dataclasses.replace(step, params=params, observation=seen, state=state, planning=planning)
        if team.game.takes_turns:
            decision = self._decide_for_mover(own, acts, is_opponent, step.params)
        else:
            rows = dataclasses.replace(own, observation=merged(seen), state=merged(state))
            decision = parted(self._stored(dataclasses.replace(rows, rank=jnp.tile(step.rank, team.size))), team.size)

        is_opponent = before.is_opponent if is_opponent is None else is_opponent
        extras, move = {"extras": decision.extras, "first": ~has_acted}, before.move
        if move and not step.evaluating:
            made = Move(seen, decision.action, decision.extras, state, ~has_acted, jnp.zeros(acts.shape), ~is_opponent)
            move = move.followed_by(made, status, team.columns(step.observation[REWARDS]))
            extras = move if team.game.takes_turns else extras
        after = Members(where(acts, decision.state, state), has_acted | acts, is_opponent, move)
        actions = {
            name: jax.tree.map(lambda leaf, at=at: leaf[at], decision.action) for at, name in enumerate(team.agents)
        }
        return actions, _swapped(extras), _swapped(after)

    def _stored(self, step: PolicyInputs) -> Decision:
        decision = self.decide_for_rows(step)
        return decision._replace(extras=()) if step.evaluating else decision

    def _decide_for_mover(
        self, step: PolicyInputs, acts: jax.Array, is_opponent: jax.Array | None, params: Mapping[str, Any]
    ) -> Decision:
        """One row for each game, since only one member can be to move. All members get its decision."""
        mover = acts.argmax(axis=0), jnp.arange(acts.shape[1])
        observation, state = jax.tree.map(lambda leaf: leaf[mover], (step.observation, step.state))
        step = dataclasses.replace(step, observation=observation, state=state)
        decision = self._stored(step)
        if is_opponent is not None:
            earlier = play_as_opponents(self._stored, step, params[self._prefix + OPPONENTS])
            decision = where(is_opponent[mover], earlier, decision)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(acts), *leaf.shape)), decision)

    def _seat_opponents(self, step: PolicyInputs, before: Members) -> jax.Array:
        """Before its first move, half of the games leave the learner only one seat."""
        size, count = before.has_acted.shape
        draw = jax.random.randint(jax.random.fold_in(step.key, 2**20), (count,), 0, 2 * size)
        seated = (draw < size) & (draw != jnp.arange(size)[:, None])
        return jnp.where(before.has_acted.any(axis=0), before.is_opponent, seated)


def _swapped(tree: Any) -> Any:
    """Environments come first in what actors hold, and members in what is worked on here."""
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)
