"""Evaluation's own settings, one robot, and what a loaded policy can tell."""

import gymnasium
import lessons
import numpy as np
import pytest
import toys
from kit import cue_dataset, rows_of, some_of, train_small

from troupe.agents import build
from troupe.experiments import evaluate, load_policy, resume, train

CUES = np.array([[-1.0], [1.0], [1.0]], np.float32)


def test_evaluation_has_its_own_arguments(refused):
    result = train_small("ppo", env=lessons.Paid, env_args={"bonus": 10}, eval_env_args={"pay": 2}, eval_every=64)
    assert {(row["episode_return"], row["eval_return"]) for row in rows_of(result) if "eval_return" in row} == {
        (11, 12)
    }
    assert evaluate(result).mean_return == 12
    with refused("'paid'"):
        train_small("ppo", env=lessons.Paid, eval_env_args={"paid": 2}, steps=10**9)


def test_sampled_actions_get_through_where_greedy_ones_are_stuck():
    result = train_small("ppo", env=lessons.Switched, eval_sample=True, eval_episodes=100, learning_rate=1e-4)
    assert -18 < result.eval_return < -9
    assert evaluate(result, sample=False).mean_return == -100
    assert -18 < evaluate(result, episodes=100).mean_return < -9


def test_one_environment_and_no_evaluation_make_exactly_one_instance(monkeypatch):
    for name in ("made", "closed"):
        monkeypatch.setattr(lessons.Robot, name, 0)
    result = train_small("dqn", env=lambda: lessons.Robot(), num_envs=1, eval_episodes=0)
    assert (lessons.Robot.made, lessons.Robot.closed, result.eval_return) == (1, 1, None)


def test_train_takes_an_instance_leaves_it_open_and_never_replays_its_actions(monkeypatch, refused):
    for name in ("made", "closed", "steps"):
        monkeypatch.setattr(lessons.Robot, name, 0)
    robot, settings = lessons.Robot(), {"hidden_sizes": [16], "sequence_length": 16, "learning_rate": 0.01}
    train("ppo", robot, steps=301, discount=0.5, quiet=True, out="run", **settings)
    with refused("instance of Robot", "env="):
        resume("run", steps=800)
    resume("run", steps=800, env=robot, quiet=True)
    assert (lessons.Robot.made, lessons.Robot.closed, lessons.Robot.steps) == (1, 0, 800)
    assert evaluate("run", env=robot).mean_return == evaluate("run", env="toys:Cue").mean_return == 8
    with refused("with num_envs", "one instance"):
        train("ppo", robot, num_envs=2)
    with refused("cannot change"):
        resume("run", env=gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize("agent", some_of(["dqn", "r2d2", "ppo", "vmpo"], lambda agent: agent in ("dqn", "vmpo")))
def test_a_policy_gives_values_in_the_units_of_rewards_for_one_observation_or_a_batch(agent, refused):
    rewards = {"normalize_rewards": True} if agent == "vmpo" else {}
    policy = load_policy(train_small(agent, env=toys.Constant, steps=3200, **rewards))
    np.testing.assert_allclose(policy.value(CUES), [2] * 3, atol=0.3)  # 1 / (1 - γ)
    np.testing.assert_allclose(policy.value(CUES[0]), policy.value(CUES)[0], atol=1e-5)
    has, lacks = (policy.action_values, policy.probabilities)[:: 1 if agent in ("dqn", "r2d2") else -1]
    assert (5 + has(CUES).argmax(axis=-1)).tolist() == policy(CUES).tolist()
    with refused("this policy has no"):
        lacks(CUES)


def test_sampled_actions_follow_the_probabilities_and_their_seed():
    cue_dataset(expert_share=0.75)
    result = train_small("bc", dataset="cue.npz")
    policy, many = load_policy(result), np.ones((4000, 1))
    chances = policy.probabilities([1.0])
    assert chances.sum() == pytest.approx(1) and chances[1] == pytest.approx(0.75, abs=0.08)
    drawn = policy(many, sample=True)
    assert np.mean(drawn == 6) == pytest.approx(chances[1], abs=0.03)
    assert (load_policy(result)(many, sample=True) == drawn).all()
    assert (load_policy(result, seed=1)(many, sample=True) != drawn).any()
    assert (policy(many) == 6).all()


@pytest.mark.slow
def test_a_batch_keeps_a_recurrent_state_for_each_row(refused):
    parts = build("ppo", toys.Cue(), core="gru", core_size=4, hidden_sizes=[8], normalize_observations=False)
    batched, single = (parts.policy(learner) for learner in [parts.learner(parts.table())] * 2)
    batched(CUES), single(CUES[1])
    fresh = parts.policy(parts.learner(parts.table())).value(CUES)
    batched.reset(np.array([True, False, True]))
    np.testing.assert_allclose(batched.value(CUES), [fresh[0], single.value(CUES[1]), fresh[2]], atol=1e-6)
    assert abs(fresh[1] - single.value(CUES[1])) > 1e-6
    with refused("remembers 3 episodes"):
        batched(CUES[0])


def test_a_continuous_policy_gives_its_critics_parameters_and_noise_past_its_warm_up(refused):
    policy = load_policy(train_small("td3", exploration_noise=0.05, random_steps=10_000))
    assert policy.params().keys() == {"policy", "critic", "statistics", "reward_size"}
    assert 0 < np.std(policy(np.ones((500, 1)), sample=True)) < 0.12
    with refused("no value", "actions alone"):
        policy.value([1.0])
