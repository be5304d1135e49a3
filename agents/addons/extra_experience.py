"""Hindsight and demonstrations: side tables that a run adds to any agent that replays transitions."""

import dataclasses
from collections.abc import Callable

import jax

from ...configs.run import RunConfig
from ...environments.goals.judge import Goals, check_has_goals
from ...environments.specs.spec import EnvironmentSpec
from ...replay.datasets.episodes import Dataset, to_transitions
from ...replay.hindsight import HindsightAdder
from ...replay.items import Item, Transition, Transitions
from ...replay.table_specs import SideTable, Uniform, capacity_to_keep
from ...runtime.errors import TroupeError
from ...runtime.seeds import Stream
from ..agent import Agent

HINDSIGHT, DEMONSTRATIONS = "hindsight", "demonstrations"


def with_extra_experience(
    agent: Agent, run: RunConfig, spec: EnvironmentSpec, goals: Callable[[], Goals], demonstrations: Dataset | None
) -> Agent:
    """Only the process that fills the table has the `demonstrations`, and only an actor asks for the `goals`."""
    if not (run.hindsight or run.demonstrations):
        return agent
    items, sampling = _replayed_transitions(agent, run)
    sides, left = {}, 1.0
    if run.demonstrations:
        size = sum(len(episode.rewards) for episode in demonstrations.episodes) if demonstrations else 1
        held = dataclasses.replace(sampling, capacity=capacity_to_keep(size), min_size=1)
        sides[DEMONSTRATIONS], left = SideTable(held, run.demonstration_share), 1 - run.demonstration_share
    if run.hindsight:
        check_has_goals(spec, run.env or "this environment")
        sides[HINDSIGHT] = SideTable(
            dataclasses.replace(sampling, capacity=run.hindsight * sampling.capacity),
            share=left * run.hindsight / (run.hindsight + 1),
            adder=lambda _: HindsightAdder(items, goals(), run.hindsight, (run.seed, Stream.HINDSIGHT)),
        )
    extended = agent.extend(side_tables=sides)
    # The pace counts the main table's rows, which are now fewer. The updates for each step stay as they were.
    rate = sampling.samples_per_insert * extended.main_rows / agent.main_rows
    table = dataclasses.replace(agent.table, sampling=dataclasses.replace(sampling, samples_per_insert=rate))
    return dataclasses.replace(extended, table=table)


def demonstration_items(demonstrations: Dataset, agent: Agent, run: RunConfig, blank: Item) -> Transition:
    if jax.tree.leaves(blank.extras):
        raise TroupeError(f"{run.agent} stores extras with each step, which demonstrations do not have.")
    items, _ = _replayed_transitions(agent, run)
    return to_transitions(demonstrations.episodes, demonstrations.spec, items)._replace(extras=blank.extras)


def _replayed_transitions(agent: Agent, run: RunConfig) -> tuple[Transitions, Uniform]:
    table = agent.table
    if not isinstance(table.items, Transitions) or not isinstance(table.sampling, Uniform):
        instead = "" if run.hindsight else " Or clone them with bc, and start from that with --init-from."
        raise TroupeError(
            f"--{HINDSIGHT if run.hindsight else DEMONSTRATIONS} is for agents that replay transitions, and this "
            f"{run.agent} does not. Try dqn, or sac or td3 without a core.{instead}"
        )
    if table.has_own_adder:
        raise TroupeError(f"{run.agent} has an adder of its own, which hindsight and demonstrations would go around.")
    return table.items, table.sampling
