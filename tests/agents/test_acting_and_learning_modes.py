"""An agent that compares its policy with the one that acted must compute both in the same way."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import linen
from kit import plan_of, rows_of, some_of, train_small

from troupe.networks import from_module

# What each agent logs when the two policies are equal.
UNCHANGED = {
    "ppo": {"kl": 0, "ratio_clipped_share": 0},
    "impala": {"importance_weight": 1},
    "vmpo": {"kl": 0},
    "mpo": {"policy/kl_mean": 0},
}


def with_dropout(observation, is_training):
    features = 30 * hk.Linear(8)(observation)
    return hk.dropout(hk.next_rng_key(), 0.5, features) if is_training else features


@pytest.mark.parametrize("agent", some_of(UNCHANGED, lambda agent: agent == "ppo"))
def test_with_dropout_a_policy_that_does_not_move_equals_the_one_that_acted(agent):
    still = {"learning_rate": 1e-20, "normalize_observations": False}  # Statistics would move the policy too.
    row = rows_of(train_small(agent, network=with_dropout, **still, steps=64, eval_episodes=0))[-1]
    assert {name: row[f"learner/{name}"] for name in UNCHANGED[agent]} == pytest.approx(UNCHANGED[agent], abs=1e-6)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"normalization": "batch"}),
        ("ppo", {"network": "modules:StatefulNNX", "core": "gru"}),
        ("impala", {"normalization": "renorm"}),
        ("vmpo", {"network": "modules:StatefulLinen"}),
        ("mpo", {"network": "modules:StatefulEquinox"}),
    ],
)
def test_batch_norm_is_refused_for_learning_where_policies_are_compared(agent, settings, refused):
    plan = plan_of(agent, **settings)  # A stored run needs only this to be evaluated or exported.
    with refused("batch norm", "the policy that acted", "--normalization layer"):
        plan.step  # noqa: B018


def test_state_that_training_does_not_change_is_accepted():
    class Frozen(linen.Module):
        @linen.compact
        def __call__(self, x):
            is_on = self.variable("constants", "is_on", lambda: jnp.array(True)).value
            return is_on * linen.BatchNorm(use_running_average=True)(linen.Dense(4)(x))

    def torso(observation):
        return jax.nn.relu(from_module(Frozen)(observation * hk.get_state("scale", (), init=jnp.ones)))

    assert plan_of("ppo", network=torso, core="gru").step.examples == 4
