"""A team's `prepare` step and losses are its agent's, on a batch of its members' steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...learners import Loss, LossInputs, Objective, Prepared
from ...learners.checks import checked_prepared
from ...learners.recipe import CallLoss
from ...replay import Sequences, Trajectory, Transitions
from ...runtime.errors import TroupeError
from ...runtime.fixed_loops import keep_if
from ..agent import Agent
from .packing import Packed, pack_sequences, pack_transitions
from .steps import member_steps, ply_steps
from .team import Team, merged, parted


class TeamBatch(NamedTuple):
    """Teams differ in size, but are cut into minibatches together. So an example has a row for each member."""

    items: Any  # [examples, members]
    source: Any  # the same: the item of replay that each came from; None if `prepare` has made other examples
    is_idle: Any  # [examples]: no item has a step of this team
    is_empty: Any  # for each item of replay: it has none; None along with `source`


class TeamLearning:
    def __init__(self, team: Team, agent: Agent, prefix: str, is_first: bool) -> None:
        self._team, self._agent, self._prefix, self._is_first = team, agent, prefix, is_first

    def objectives(self) -> dict[str, Objective]:
        return {self._prefix + name: self._for_the_game(each) for name, each in self._agent.objectives.items()}

    def prepare(self, step: LossInputs[Trajectory]) -> Prepared:
        size, packed = step.batch.size, self.pack(step.batch, jax.random.fold_in(step.key, 2**21))
        width = len(packed.rows) // size
        has_steps = packed.could_start.any().astype(jnp.int32)
        is_idle = (jax.lax.pmin(has_steps, step.axis_name) if step.axis_name else has_steps) == 0

        own = dataclasses.replace(self.own(step), batch=packed.items, weights=jnp.ones(len(packed.rows)))
        prepared = self.prepare_rows(own)
        params = keep_if(~is_idle, dict(prepared.params), {name: own.params[name] for name in prepared.params})
        examples = len(jax.tree.leaves(prepared.batch)[0]) // width
        source, is_empty = packed.rows % size, ~packed.could_start.reshape(-1, size).any(axis=0)
        by_example = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), parted(prepared.batch, width))
        origins = (source.reshape(width, size).T, is_empty) if examples == size else (None, None)
        batch = TeamBatch(by_example, origins[0], jnp.full(examples, is_idle), origins[1])
        return Prepared(batch, self.named(params), self.named(prepared.metrics))

    def pack(self, batch: Trajectory, key: jax.Array) -> Packed:
        """Return the agent's items, the same number of them for each item of replay."""
        team, spec = self._team, self._agent.table.items
        members = member_steps(batch, team)
        if isinstance(spec, Transitions):
            return pack_transitions(members, spec, batch.size * (1 if team.game.takes_turns else team.size), key)
        return pack_sequences(members, spec, key)

    def prepare_rows(self, step: LossInputs[Any]) -> Prepared:
        agent, prepare = self._agent, self._agent.schedule.prepare
        return (
            checked_prepared(prepare(step, agent.config, agent.networks), prepare) if prepare else Prepared(step.batch)
        )

    def own(self, step: LossInputs[Any]) -> LossInputs[Any]:
        """With the team's groups alone, under its agent's names."""

        def unnamed(groups: Mapping[str, Any]) -> dict[str, Any]:
            return {name: groups[self._prefix + name] for name in self._agent.groups if self._prefix + name in groups}

        return dataclasses.replace(step, params=unnamed(step.params), targets=unnamed(step.targets))

    def named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._prefix + name: value for name, value in values.items()}

    def _for_the_game(self, objective: Objective) -> Objective:
        name, is_prioritized = self._team.name, getattr(self._agent.config, "prioritized", False)

        def around(call: CallLoss, step: LossInputs[Any], _: Any) -> Loss:
            batch: TeamBatch = step.batch[name]
            items = merged(batch.items)
            weights = step.weights[batch.source.ravel()] if is_prioritized else jnp.ones(len(jax.tree.leaves(items)[0]))
            own = dataclasses.replace(self.own(step), batch=items, weights=weights)
            loss = objective.around(call, own, self._agent.networks)
            has_priorities = is_prioritized and loss.priorities is not None
            priorities = self._by_item(loss.priorities, batch) if has_priorities else None
            return dataclasses.replace(loss, priorities=priorities, state=self.named(loss.state))

        groups = [self._prefix + group for group in objective.groups]
        return dataclasses.replace(objective, groups=groups, around=around, when=lambda batch: ~batch[name].is_idle[0])

    def _by_item(self, priorities: jax.Array, batch: TeamBatch) -> jax.Array:
        """The largest of its rows'. NaN leaves an item's as it is, or as the teams before have set it."""
        largest = jnp.full(len(batch.is_empty), -1.0).at[batch.source.ravel()].max(jnp.abs(priorities))
        return jnp.where(largest >= 0, largest, jnp.where(batch.is_empty & self._is_first, 0.0, jnp.nan))


class SearchLearning(TeamLearning):
    """AlphaZero learns from both players' moves in the order of the game, which is how its search values them."""

    def pack(self, batch: Trajectory, key: jax.Array) -> Packed:
        spec = self._agent.table.items
        if not isinstance(spec, Sequences):
            raise TroupeError("an agent with AlphaZero's config learns from Sequences. Give its table those.")
        whole = dataclasses.replace(spec, length=batch.reward.shape[1])
        return pack_sequences(ply_steps(batch, self._team), whole, key)
