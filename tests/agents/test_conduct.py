"""How agents act and keep their targets, seen through their public parts."""

import shutil

import gymnasium
import jax
import numpy as np
import pytest
from kit import CONTINUOUS, RAW, ROOT, assert_trees_close, plan_of, rows_of, small, some_of, train_small
from toys import Cue

from troupe.agents import build
from troupe.experiments import load_policy, train
from troupe.experiments.results.loading import load

NOT_FOR_BUILD = ("env", "env_args", "eval_every", "eval_episodes", "loggers")


def parts_of(agent, env, **changes):
    return build(
        agent, env, **{key: value for key, value in small(agent, **changes).items() if key not in NOT_FOR_BUILD}
    )


def act_until_it_can_step(env, actor, learner):
    actor.end_episodes()
    observation, _ = env.reset(seed=0)
    while not learner.can_step():
        observation, reward, terminated, truncated, _ = env.step(actor.select_action(observation))
        actor.observe(observation, reward, terminated, truncated)
        if terminated or truncated:
            observation, _ = env.reset()


def differ(one, two):
    return any((a != b).any() for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(two), strict=True))


@pytest.mark.parametrize("agent", some_of(CONTINUOUS, lambda agent: agent in ("td3", "sac")))
def test_the_first_actions_are_uniform_over_the_range_and_later_ones_are_not(agent):
    parts, count = parts_of(agent, Cue(continuous=True), random_steps=4000), 4000
    actor, blank = parts.actor(parts.learner(parts.table()), num_envs=count), np.zeros((count, 1), np.float32)

    def distance_from_uniform():  # Kolmogorov and Smirnov's; 0.03 is its 0.1% point
        actions = np.sort(actor.select_action(blank).ravel())
        actor.observe(blank, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool))
        return np.abs((actions - 2) / 4 - np.linspace(0, 1, count)).max()

    assert distance_from_uniform() < 0.03 < distance_from_uniform()


def test_td3s_policy_and_both_targets_move_only_every_policy_delay_updates():
    env = Cue(continuous=True)
    parts = parts_of("td3", env, **RAW, policy_delay=3, updates_per_call=1, target_rate=0.25)
    learner = parts.learner(table := parts.table())
    actor = parts.actor(learner, table)
    for update in range(1, 7):
        act_until_it_can_step(env, actor, learner)
        params, targets = learner.params(), learner.params("targets")
        learner.step()
        assert differ(learner.params()["critic"], params["critic"])
        assert differ(learner.params()["policy"], params["policy"]) == (update % 3 == 0)
        rate = 0.25 * (update % 3 == 0)
        expected = jax.tree.map(lambda old, new, rate=rate: old + rate * (new - old), targets, learner.params())
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), learner.params("targets"), expected)


def test_vmpo_acts_with_its_target():
    env = Cue(continuous=True)
    parts = parts_of("vmpo", env, **RAW, target_period=2)
    learner = parts.learner(table := parts.table())
    actor, actions = parts.actor(learner, table), []
    for _ in range(3):
        actions.append(parts.actor(learner, seed=0).select_action(np.ones(1, np.float32)))
        before = learner.params()["network"]["mean"]
        act_until_it_can_step(env, actor, learner)
        learner.step()
        assert differ(learner.params()["network"]["mean"], before)
    assert actions[0] == actions[1] != actions[2]


def test_max_kl_ends_ppos_epochs_early():
    def updates_and_kl(**limit):
        result = train_small("ppo", epochs=10, minibatches=1, learning_rate=0.02, steps=64, log_every=1, **limit)
        return result.learner_steps, max(row.get("learner/kl", 0) for row in rows_of(result))

    (all_updates, free_kl), (updates, kl) = updates_and_kl(), updates_and_kl(max_kl=1e-3)
    assert updates < all_updates / 2 == 20
    assert kl < free_kl / 2


def test_r2d2_holds_its_importance_exponent_but_in_runs_stored_when_it_rose():
    def last_weight(agent):
        return agent.table.sampling.weights(np.array([0.1, 0.4]), progress=1.0)[1]

    env = gymnasium.make("CartPole-v1")
    shutil.copytree(ROOT / "tests" / "data" / "format-1" / "r2d2", "run")
    assert last_weight(build("r2d2", env).agent) == pytest.approx(0.25**0.6)
    assert last_weight(build("dqn", gymnasium.make("Acrobot-v1"), prioritized=True).agent) == pytest.approx(0.25)
    assert last_weight(load("run", "last")[0].agent) == pytest.approx(0.25)


@pytest.mark.slow
def test_ppo_learns_the_same_from_the_values_of_acting_as_from_a_second_pass():
    def after_two_batches(reuse):
        settings = small("ppo", env="toys:PixelCue", sequence_length=12, steps=96, optimizer="sgd", reuse_values=reuse)
        extras = plan_of("ppo", **settings).blank_step.extras
        assert ("value" in extras) == reuse
        return load_policy(train("ppo", quiet=True, **settings | {"eval_episodes": 0})).params()

    assert_trees_close(after_two_batches(True), after_two_batches(False))
