"""Rewards are scaled by what episodes return, and a categorical critic's range follows that."""

import jax
import numpy as np
import pytest
from kit import rows_of, train_small

from troupe.agents.addons.reward_scaling import SequenceEnds, running_returns
from troupe.experiments import load_policy
from troupe.replay import Trajectory

WAGES_SO_FAR = np.cumsum(0.9 ** np.arange(40))


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"sequence_length": 4}),
        ("impala", {"env": "payers:PureWage", "sequence_length": 5, "num_envs": 2, "batch_size": 8, "devices": 2}),
        pytest.param("ppo", {"sequence_length": 40}, marks=pytest.mark.slow),
        # Actors stop in mid-episode, which matters little only after many episodes.
        pytest.param("ppo", {"sequence_length": 4, "actors": 2, "steps": 8000}, marks=pytest.mark.slow),
    ],
)
def test_the_scale_of_rewards_does_not_depend_on_where_sequences_are_cut(agent, settings):
    row = rows_of(train_small(agent, **{"env": "payers:Wage", "steps": 1600, "discount": 0.9} | settings))[-1]
    assert row["learner/return_mean"] == pytest.approx(WAGES_SO_FAR.mean(), rel=0.02)
    assert row["learner/return_std"] == pytest.approx(WAGES_SO_FAR.std(), rel=0.02)


@pytest.mark.parametrize("batch_size", [2, 12])
@pytest.mark.parametrize(("period", "tells_apart"), [(3, True), (2, True), (3, False)])
def test_a_sequence_takes_up_its_own_environments_sum(batch_size, period, tells_apart):
    """By their observations if environments send in any order, and by the order if all observations are alike."""
    random = np.random.default_rng(0)
    reward, first = random.normal(size=(4, 40)), random.random((4, 40)) < 0.1
    first[:, 0] = True
    observation = random.normal(size=(4, 41, 2)) * tells_apart
    expected = reward.copy()
    for time in range(1, 40):
        expected[:, time] += 0.9 * expected[:, time - 1] * ~first[:, time]

    senders = random.permutation(np.tile(np.arange(4), 12)) if tells_apart else np.tile(np.arange(4), 12)
    turns = np.array([np.sum(senders[:place] == sender) for place, sender in enumerate(senders)])
    ends, call = SequenceEnds.start(4), jax.jit(running_returns, static_argnums=(2, 3, 4))
    for rows in np.arange(48).reshape(-1, batch_size):
        env, time = senders[rows, None], period * turns[rows, None] + np.arange(3)
        seen, following = observation[env, time], observation[env, time + 1]
        batch = Trajectory(seen, (), reward[env, time], (), first[env, time], (), following, (), (), ())
        sums, ends = call(batch, ends, 0.9, 4, period)
        np.testing.assert_allclose(sums, expected[env, time], atol=1e-5)


@pytest.mark.slow
def test_d4pg_finds_the_best_action_though_its_return_is_past_the_atoms():
    settings = {"min_value": -1000, "max_value": 1000, "atoms": 51, "steps": 2400, "log_every": 200}
    result = train_small("d4pg", env="payers:Jackpot", env_args={"continuous": True}, **settings)
    assert result.eval_return > 5900
    assert rows_of(result)[-1]["learner/critic/q"] == pytest.approx(5400, rel=0.1)  # a mean over replay


def test_categorical_dqn_values_actions_whose_returns_are_past_the_atoms():
    result = train_small("dqn", env="payers:Jackpot", q_loss="categorical", steps=2400, learning_rate=0.02)
    values = load_policy(result).action_values(np.ones(1, np.float32))
    np.testing.assert_allclose(values, [2000, 2000, 9000, 2000], rtol=0.1)


def test_the_range_follows_a_sum_of_rewards_that_each_fit_it():
    settings = {"discount": 0.8, "n_step": 1, "eval_episodes": 0, "learning_rate": 0.02, "log_every": 200}
    row = rows_of(train_small("dqn", env="payers:Rent", q_loss="categorical", steps=2400, **settings))[-1]
    assert row["learner/q"] == pytest.approx(-250, rel=0.05)
    assert row["learner/return_scale"] <= 250 / 90 + 1e-3


@pytest.mark.parametrize("agent", ["impala", pytest.param("vmpo", marks=pytest.mark.slow)])
def test_the_reward_for_entropy_is_in_the_values(agent):
    """Both actions pay 1, so the policy stays uniform, and earns log 2 more at every step."""
    settings = {"env": "toys:Constant", "discount": 0.8, "normalize_rewards": False, "learning_rate": 0.02}
    row = rows_of(train_small(agent, **settings, entropy_reward=1, entropy_cost=1, steps=3200, log_every=400))[-1]
    assert row["learner/value"] == pytest.approx((1 + np.log(2)) / (1 - 0.8), abs=0.3)
