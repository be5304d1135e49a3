"""Makes an agent learn for a team. Its `prepare` steps and losses get a batch of the members' own steps."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...configs.built_in.off_policy import AlphaZeroConfig
from ...learners import Loss, LossInputs, Objective, Prepared
from ...learners.recipe import CallLoss
from ...replay import Sequences, Trajectory, Transitions
from ...runtime.errors import TroupeError
from ...runtime.fixed_loops import keep_if
from ..agent import Agent
from .packing import Packed, pack_sequences, pack_transitions
from .steps import member_steps, ply_steps
from .team import Team, merged, moved, parted


class TeamBatch(NamedTuple):
    """Teams differ in size, but are cut into minibatches together. So an example has a row for each member."""

    items: Any  # [examples, members]
    is_idle: Any  # [examples]: No item has a step of this team.
    source: Any = None  # [examples, members]: the item of replay that a row came from, if examples are still items
    is_empty: Any = None  # for each item of replay: it has no step of this team


def with_members_steps(agent: Agent, team: Team) -> Agent:
    """Returns an agent that takes batches of the game's steps, and gives its own parts those of the team's members."""

    def for_members(objective: Objective) -> Objective:
        around = functools.partial(_around, agent, team, objective)
        return dataclasses.replace(objective, around=around, when=lambda batch: ~batch.is_idle[0])

    objectives = {name: for_members(objective) for name, objective in agent.objectives.items()}
    schedule = dataclasses.replace(agent.schedule, prepare=functools.partial(_prepare, agent, team))
    return dataclasses.replace(agent, objectives=objectives, schedule=schedule)


def _prepare(agent: Agent, team: Team, step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
    size, packed = step.batch.size, _pack(agent, team, step.batch, jax.random.fold_in(step.key, 2**21))
    width, has_steps = len(packed.rows) // size, packed.could_start.any().astype(jnp.int32)
    is_idle = (jax.lax.pmin(has_steps, step.axis_name) if step.axis_name else has_steps) == 0

    own = dataclasses.replace(step, batch=packed.items, raw_batch=packed.items, weights=jnp.ones(len(packed.rows)))
    prepared = agent.schedule.prepare(own, config, networks)
    params = keep_if(~is_idle, dict(prepared.params), {name: own.params[name] for name in prepared.params})
    items, raw, source = moved(parted((prepared.batch, prepared.raw_batch, packed.rows % size), width), 0, 1)
    examples, is_empty = len(jax.tree.leaves(items)[0]), ~packed.could_start.reshape(-1, size).any(axis=0)
    batch = TeamBatch(items, jnp.full(examples, is_idle), *((source, is_empty) if examples == size else ()))
    return Prepared(batch, params, prepared.metrics, raw)


def _pack(agent: Agent, team: Team, batch: Trajectory, key: jax.Array) -> Packed:
    """Returns the agent's items, the same number of them for each item of replay."""
    spec = agent.table.items
    if isinstance(agent.config, AlphaZeroConfig):  # It learns from both players' moves, as its search values them.
        if not isinstance(spec, Sequences):
            raise TroupeError("an agent with AlphaZero's config learns from Sequences. Give its table those.")
        return pack_sequences(ply_steps(batch, team), dataclasses.replace(spec, length=batch.reward.shape[1]), key)
    if isinstance(spec, Transitions):
        count = batch.size * (1 if team.game.takes_turns else team.size)
        return pack_transitions(member_steps(batch, team), spec, count, key)
    return pack_sequences(member_steps(batch, team), spec, key)


def _around(agent: Agent, team: Team, own: Objective, call: CallLoss, step: LossInputs[TeamBatch], nets: Any) -> Loss:
    batch, is_prioritized = step.batch, getattr(agent.config, "prioritized", False)
    items, raw = merged((batch.items, step.raw_batch))
    weights = step.weights[batch.source.ravel()] if is_prioritized else jnp.ones(len(jax.tree.leaves(items)[0]))
    loss = own.around(call, dataclasses.replace(step, batch=items, raw_batch=raw, weights=weights), nets)
    if not is_prioritized or loss.priorities is None:
        return dataclasses.replace(loss, priorities=None)
    # An item's priority is the maximum over its agents. NaN leaves it as it is, or as an earlier team has set it.
    largest = jnp.full(len(batch.is_empty), -1.0).at[batch.source.ravel()].max(jnp.abs(loss.priorities))
    otherwise = jnp.where(batch.is_empty & (team.name == team.game.scored[0]), 0.0, jnp.nan)
    return dataclasses.replace(loss, priorities=jnp.where(largest >= 0, largest, otherwise))
