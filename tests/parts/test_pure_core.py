"""Acting, making items and learning are JAX that one compiled function can call."""

import jax
import jax.numpy as jnp
import numpy as np
from kit import plan_of

from troupe.learners.layout import join_all
from troupe.learners.sgd_step import Batches
from troupe.replay import Trajectory
from troupe.replay.adders import cut_items


def test_a_whole_round_traces_and_learns_inside_one_scan():
    plan, width = plan_of("dqn", n_step=2, updates_per_call=1), 16
    policy, sgd_step = plan.policy(np.zeros(width), [0], evaluating=False), plan.step.sgd_step

    def one_round(state, key):
        params = join_all(sgd_step.layouts, state.params)
        cues = jnp.sign(jax.random.normal(key, (3, width, 1)))

        def act(time):
            data = jax.random.key_data(jax.random.fold_in(key, time))
            action = policy.decide(params, cues[time], (), data, jnp.zeros(2)).action
            reward, no = 1.0 * (action == (cues[time, :, 0] > 0)), jnp.zeros(width, bool)
            return Trajectory(cues[time], action, reward, jnp.ones(width), no, no, cues[time + 1], (), (), action * 0)

        items = cut_items(jax.vmap(act)(jnp.arange(2)), plan.agent.table.items)
        return sgd_step(state, Batches(jax.tree.map(lambda leaf: leaf[None], items), None, None, jnp.zeros(())))[0], ()

    state, _ = jax.lax.scan(one_round, sgd_step.init(np.zeros(2, np.uint32)), jax.random.split(jax.random.key(0), 300))
    values = plan.agent.networks.q(join_all(sgd_step.layouts, state.params)["q"], np.array([[-1.0], [1.0]]))
    assert values.argmax(axis=-1).tolist() == [0, 1]
