"""A network that is called more than once in the loss that trains it."""

import haiku as hk
import jax
import numpy as np
import pytest
from kit import plan_of
from paper import inputs

from troupe.networks import Network
from troupe.networks.network import STATE, Training


def in_training(params):
    return params | {STATE: Training(params[STATE], jax.random.key(0))}


def test_no_two_calls_share_a_dropout_mask():
    network = Network(lambda x: hk.dropout(hk.next_rng_key(), 0.5, x), np.ones(64))
    params = in_training(network.init(jax.random.key(0)))
    assert len({tuple(network(params, np.ones(64)).tolist()) for _ in range(3)}) == 3


@pytest.mark.parametrize("name", ["dqn", "r2d2", "impala"])
def test_next_observations_stay_out_of_batch_norms_statistics(name):
    plan = plan_of(name, normalization="batch")
    agent, blank = plan.agent, plan.tables.blank
    (objective,) = agent.objectives.values()
    (group,) = objective.groups
    batch = jax.tree.map(lambda leaf: np.ones((4, *leaf.shape), leaf.dtype), blank)

    @jax.jit
    def state_after(batch):
        start = agent.groups[group].init(jax.random.key(0))
        params = in_training(start)
        objective.loss(inputs({group: params}, {group: start}, batch), agent.config, agent.networks)
        return jax.numpy.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params[STATE].state)])

    before = state_after(batch)
    np.testing.assert_array_equal(state_after(batch._replace(next_observation=9 * batch.observation)), before)
    assert (state_after(batch._replace(observation=9 * batch.observation)) != before).any()
