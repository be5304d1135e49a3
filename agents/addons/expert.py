"""Gives the add-ons that imitate a second source of batches, which holds the steps of the run's `expert`."""

import dataclasses
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import optax

from ...configs import OnlineConfig
from ...configs.run import RunConfig
from ...environments import Nest
from ...environments.specs.reading import Reading
from ...environments.specs.spaces import MASK
from ...environments.specs.spec import EnvironmentSpec
from ...learners import BatchSource
from ...replay.datasets.checks import check_data
from ...replay.datasets.episodes import to_transitions
from ...replay.datasets.loading import load_dataset
from ...replay.items import Transition, Transitions
from ...runtime.errors import TroupeError
from ..agent import Agent

EXPERT = "expert"


def with_expert(agent: Agent, batch_size: int, add_on: str) -> Agent:
    """Declares `step.batches["expert"]`: single steps with a `discount` of 0 or 1, which the run's plan fills in.

    The agent's own transitions become single steps too, since a reward that is worked out when a batch is drawn
    cannot count the steps inside a longer one.
    """
    if not isinstance(agent.config, OnlineConfig):
        raise TroupeError(f"{add_on} is for an agent that learns from rewards online, such as ppo or sac.")
    if EXPERT in agent.datasets:
        raise TroupeError("gail and sqil each replace the rewards, so add only one of them.")
    if isinstance(items := agent.table.items, Transitions):
        table = dataclasses.replace(agent.table, items=dataclasses.replace(items, n_step=1))
        agent = dataclasses.replace(agent, table=table)
    return agent.extend(datasets={EXPERT: BatchSource(_left_to_the_run, batch_size)})


def with_the_runs_expert(agent: Agent, run: RunConfig, spec: EnvironmentSpec) -> Agent:
    """Only the learner loads the expert's dataset, so actors and loaded policies do without the file."""
    source = agent.datasets.get(EXPERT)
    if not (source and source.load is _left_to_the_run):
        if run.expert:
            raise TroupeError("--expert does nothing without an add-on that imitates. Add --add gail, or --add sqil.")
        return agent
    if not run.expert:
        _left_to_the_run()
    filled = BatchSource(functools.partial(_load, run, spec), source.batch_size)
    return dataclasses.replace(agent, datasets={**agent.datasets, EXPERT: filled})


def _left_to_the_run() -> NoReturn:
    raise TroupeError("imitation needs episodes of an expert. Add --expert, with an .npz file or a Minari id.")


def _load(run: RunConfig, spec: EnvironmentSpec) -> Transition:
    data = load_dataset(str(run.expert), spec, run.env, Reading.of(run), needs_rewards=False)
    check_data(data, run, is_new=False)
    return to_transitions(data.episodes, spec, Transitions(discount=1.0))


def blur(experts: Nest, rows: int, noise: float, key: jax.Array) -> Nest:
    """Returns noise to add to `rows` steps, in proportion to the spread of each of the expert's continuous values."""

    def shift(path: jax.tree_util.KeyPath, leaf: jax.Array, key: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or jax.tree_util.DictKey(MASK) in path:
            return jnp.zeros_like(leaf, shape=())
        return noise * leaf.std(axis=0) * jax.random.normal(key, (rows, *leaf.shape[1:]))

    return jax.tree.map_with_path(shift, experts, optax.tree.split_key_like(key, experts))
