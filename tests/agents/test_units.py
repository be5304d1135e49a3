"""With default settings, an agent learns the same in any units, and reports in the user's."""

import itertools

import jax
import numpy as np
import pytest
from kit import CONTINUOUS, OFFLINE, rows_of, some_of, train_small
from units import UNITS, Tank

from troupe.agents.addons.reward_size import RewardSize
from troupe.configs.catalog import BUILT_IN
from troupe.experiments import load_policy
from troupe.learners import Loss
from troupe.networks import Statistics
from troupe.networks.statistics import normalize_observation, update_observation_statistics

STATES = np.array([[-0.6, 0.4, 1], [0.2, -0.7, 1], [0.5, 0.6, 1], [0.9, -0.1, 1]])
STICKS = np.array([[4, 1, 1], [5, 2, 1], [2, 2, 1]])
VALUE_METRICS = ("learner/q", "learner/critic/q", "learner/value")
VARIANTS = {
    "dqn-categorical": {"q_loss": "categorical"},
    "dqn-munchausen": {"q_loss": "munchausen", "prioritized": True},
    "sac-discrete": {},
    "sac-core": {"core": "gru", "core_size": 4, "sequence_length": 4, "burn_in": 1},
    "ppo-continuous": {},
    "td3-devices": {"devices": 2},
}


def write_dataset(path, units):
    env, random, rows = Tank(units, continuous=True), np.random.default_rng(0), []
    for seed in range(30):
        (seen, _), is_over = env.reset(seed=seed), False
        while not is_over:
            action = random.uniform(-1, 1, 1).astype(np.float32)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((seen, action, reward, following, terminated, truncated))
            seen, is_over = following, terminated or truncated
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return path


def after_the_first_updates(name, units, **changes):
    """Returns what the policy does in some states, and its values, with the last row of metrics."""
    agent, (factor, offset, pay) = name.partition("-")[0], UNITS[units]
    continuous = name != "sac-discrete" and (agent in (*CONTINUOUS, *OFFLINE) or name == "ppo-continuous")
    settings = {"env": "units:Tank", "env_args": {"units": units, "continuous": continuous}, "steps": 96}
    settings |= {"random_steps": 16, "critic_learning_rate": 2e-3} if agent in CONTINUOUS else {}
    settings |= {"dataset": write_dataset(f"{units}.npz", units), "steps": 20} if agent in OFFLINE else {}
    settings |= {"env": "units:CountedNim", "env_args": {"units": units}} if agent == "alphazero" else {}
    settings |= {"min_replay_size": 16} if agent == "r2d2" else {}
    settings |= {"teacher": "teachers:first_choice"} if agent == "dagger" else {}
    result = train_small(agent, **settings | VARIANTS.get(name, {}) | changes, eval_episodes=0, log_every=1000)
    assert result.learner_steps >= 5 and not result.skipped_updates
    policy, seen = load_policy(result), np.float32((STICKS if agent == "alphazero" else STATES) * factor + offset)
    policy = policy["first"] if agent == "alphazero" else policy
    if agent in ("dqn", "r2d2", "pqn"):
        answers = [policy.action_values(seen) / pay]
    else:
        answers = [policy(seen) if continuous else policy.probabilities(seen)]
    answers += [policy.value(seen) / pay] if agent in ("ppo", "impala", "vmpo", "alphazero") else []
    row = rows_of(result)[-1]
    return np.concatenate([*map(np.ravel, answers), [row[key] / pay for key in VALUE_METRICS if key in row]])


@pytest.mark.parametrize("name", some_of([*BUILT_IN, *VARIANTS], lambda name: name in ("dqn", "ppo", "sac")))
def test_the_first_updates_give_the_same_actions_and_values_in_any_units(name):
    plain = after_the_first_updates(name, "plain")
    for units in ("small", "large"):
        np.testing.assert_allclose(after_the_first_updates(name, units), plain, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["normalize_observations", "normalize_rewards"])
def test_units_do_matter_once_either_is_turned_off(setting):
    plain, small = (after_the_first_updates("dqn", units, **{setting: False}) for units in ("plain", "small"))
    assert not np.allclose(plain, small, rtol=0.05, atol=0.05)


def sizes_seen(step, config, networks, *, original):
    sizes = {name: abs(batch.reward).mean() for name, batch in (("raw", step.raw_batch), ("scaled", step.batch))}
    return original(step, config, networks) + Loss(0.0, sizes)


def test_a_loss_sees_scaled_rewards_and_still_has_the_raw_ones():
    task = {"env": "units:Tank", "env_args": {"units": "large"}, "loss": sizes_seen, "steps": 800}
    row = rows_of(train_small("dqn", **task, eval_episodes=0))[-1]
    assert row["learner/raw"] == pytest.approx(row["learner/scaled"] * row["learner/reward_scale"], rel=0.02)
    assert 0.1 < row["learner/scaled"] < 1 and 1e4 < row["learner/raw"] < row["learner/largest_reward"] < 1e5


KINDS = ("constant feature", "late feature", "huge observation", "huge reward", "late reward")


@pytest.mark.parametrize(
    ("agent", "kind"),
    some_of(itertools.product(["dqn", "ppo", "sac"], KINDS), lambda *case: case == ("ppo", "huge observation")),
)
def test_an_awkward_scale_gives_no_nan_and_no_collapse(agent, kind):
    task = {"env": "units:Awkward", "env_args": {"kind": kind, "continuous": agent == "sac"}}
    result = train_small(agent, **task, eval_env_args={"late": 0, "kind": kind.replace("huge", "no")}, steps=4000)
    assert result.skipped_updates == 0
    assert result.eval_return > 7


@pytest.mark.parametrize(
    ("rewards", "goes_on", "scale"),
    [
        ([3.0] * 4, True, 3 / np.sqrt(1 - 0.8**2)),  # every step pays
        ([0, 0, 0, -5.0], [True, True, True, False], 5),  # only the end pays, however seldom
        ([0, 0, 3, -4.0], True, np.sqrt(12.5 * (1 + 0.5 * 0.8**2 / (1 - 0.8**2)))),
        ([0.0] * 4, True, 1),
    ],
)
def test_the_scale_of_rewards_is_the_size_of_a_return_that_starts_with_one(rewards, goes_on, scale):
    rewards, goes_on = np.float32(rewards), np.broadcast_to(goes_on, 4)
    size = RewardSize.start().update(rewards[:2], goes_on[:2], 0.8, None).update(rewards[2:], goes_on[2:], 0.8, None)
    assert size.scale == pytest.approx(scale, rel=1e-5)


@pytest.mark.parametrize("place", [0, 5], ids=["in the first batch", "later"])
def test_one_huge_value_leaves_the_statistics_usable_and_frequent_ones_widen_them(place):
    batches = np.random.default_rng(0).normal(size=(40, 64, 2)).astype(np.float32)
    batches[place, 7, 0] = 1e30
    batches[20:, ::4, 1] = 100
    statistics, update = Statistics.start((2,)), jax.jit(update_observation_statistics, static_argnums=2)
    for batch in batches:
        statistics = update(statistics, batch, None)
    assert statistics.std[0] == pytest.approx(1, abs=0.15)
    assert statistics.std[1] == pytest.approx(batches[..., 1].std(), rel=0.15)


def test_a_glitch_that_is_drawn_again_and_again_is_left_out_but_a_move_of_the_whole_feature_is_not():
    batches = np.random.default_rng(0).normal(size=(40, 64, 2)).astype(np.float32)
    batches[:, :3, 0] = 9999
    batches[20:, :, 1] += 9999
    statistics, update = Statistics.start((2,)), jax.jit(update_observation_statistics, static_argnums=2)
    for batch in batches:
        statistics = update(statistics, batch, None)
    assert statistics.std[0] == pytest.approx(1, abs=0.1) and statistics.std[1] > 4000


def test_a_constant_feature_is_exactly_zero():
    values = np.full((7, 3), [0.1, 1234.567, -3e9], np.float32)
    statistics = update_observation_statistics(Statistics.start((3,)), values, None).update(values[:3])
    assert not normalize_observation(statistics, values).any()
