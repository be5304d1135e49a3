"""GAIL, SQIL and DAgger learn from an expert, with the environment's rewards hidden."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import teachers
from kit import RAW, flags, plan_of, rows_of, small, some_of, train_small
from paper import inputs

from troupe.agents.addons.expert import blur
from troupe.agents.addons.gail import GAILSettings, gail
from troupe.agents.addons.sqil import mix_in_the_expert
from troupe.cli.main import main
from troupe.experiments import evaluate, load_policy, record, resume
from troupe.replay import Transition

ADD_ONS = [("gail", "ppo"), ("gail", "sac"), ("gail", "impala"), ("gail", "r2d2"), ("sqil", "dqn"), ("sqil", "td3")]


def imitating(add_on, agent, **changes):
    continuous = agent in ("sac", "td3")
    expert, env_args = teachers.push_with_the_cue if continuous else teachers.follow_the_cue, {"continuous": continuous}
    if not Path("expert.npz").exists():
        record(expert, "expert.npz", env="teachers:unpaid_cue", env_args=env_args, episodes=4)
    task = {"env": "teachers:unpaid_cue", "env_args": env_args, "steps": 4800 if agent == "sac" else 2400}
    return task | {"add": [add_on], "expert": "expert.npz"} | changes


@pytest.mark.parametrize(("add_on", "agent"), some_of(ADD_ONS, lambda _, agent: agent in ("ppo", "dqn")))
def test_four_episodes_of_an_expert_teach_a_task_whose_rewards_are_hidden(add_on, agent, capsys):
    assert main(["train", agent, *flags(small(agent, **imitating(add_on, agent))), "--out=run", "--quiet"]) == 0
    assert "random play" not in capsys.readouterr().out
    Path("expert.npz").unlink()  # A trained policy does without it.
    env_args = {"continuous": agent in ("sac", "td3")}
    assert evaluate("run", env="toys:Cue", env_args=env_args).mean_return > 7


@pytest.mark.slow
@pytest.mark.parametrize(("add_on", "agent"), [("gail", "ppo"), ("gail", "dqn"), ("sqil", "dqn")])
@pytest.mark.parametrize(("expert", "length"), [(teachers.leave, 1), (teachers.first_choice, 8)])
def test_imitation_favours_neither_ending_an_episode_nor_staying_alive(add_on, agent, expert, length):
    record(expert, "expert.npz", env=teachers.Exit, episodes=200 // length)
    settings = {"env": teachers.Exit, "add": [add_on], "expert": "expert.npz", "steps": 3000, "discount": 0.9}
    assert set(evaluate(train_small(agent, **settings)).lengths) == {length}


def two_batches():
    def batch(seed, discount):
        seen, action = np.random.default_rng(seed).normal(size=(4, 1)), np.array([0, 1, 1, seed])
        return Transition(seen, action, np.full(4, 9.0), np.array(discount), seen + 1, (), np.zeros(4))

    return batch(0, [0.5, 0, 0.5, 0.5]), batch(1, [1.0, 1, 1, 0])


def test_gails_loss_is_the_cross_entropy_and_its_reward_the_log_chance_with_an_absorbing_state():
    plan, (own, shown) = plan_of("dqn", **RAW), two_batches()
    agent = gail(plan.agent, GAILSettings(hidden_sizes=(3,), noise=0.0), plan.spec)
    weights = agent.groups["gail_discriminator"].init(jax.random.key(0))
    params = {"gail_discriminator": weights, "gail_endings": np.array([0.25, 0.5])}
    step = inputs(params, {}, own)
    step = type(step)(**vars(step) | {"raw_batch": step.batch, "batches": {"expert": shown}})
    b, w, head_b, head_w = sorted(
        jax.tree.leaves(weights), key=lambda each: [(3,), (3, 3), (1,), (3, 1)].index(each.shape)
    )

    def logit(batch):
        return (np.tanh(np.hstack([batch.observation, np.eye(2)[batch.action]]) @ w + b) @ head_w + head_b)[:, 0]

    chances = [1 / (1 + np.exp(-logit(each))) for each in (own, shown)]
    expected = -(np.log(1 - chances[0]).mean() + np.log(chances[1]).mean()) / 2
    assert agent.objectives["gail"].loss(step, plan.config, None).value == pytest.approx(expected, rel=1e-5)

    # With a discount of 0.5, a step that terminates is followed by one more, in the absorbing state.
    absorbed = [2 * share / (1 + 2 * share) for share in (0.25, 0.5 + 0.05 * (0.25 - 0.5))]
    odds = np.exp(np.array(logit(own))) * (1 - absorbed[1]) / (1 - absorbed[0])
    reward = np.log(odds / (1 + odds))
    reward[1] += np.log((absorbed[1] + 0.01) / (sum(absorbed) + 0.02))
    np.testing.assert_allclose(agent.schedule.prepare[0](step, plan.config, None).batch.reward, reward, atol=1e-5)
    blurred = gail(plan.agent, GAILSettings(hidden_sizes=(3,), noise=1.0), plan.spec).objectives["gail"]
    assert blurred.loss(step, plan.config, None).value != pytest.approx(expected, rel=1e-3)


def test_sqil_pays_1_for_the_experts_half_and_for_ever_after_its_termination():
    own, shown = two_batches()
    step = inputs({}, {}, own)
    step = type(step)(**vars(step) | {"raw_batch": step.batch, "batches": {"expert": shown}})
    mixed = mix_in_the_expert(step, plan_of("dqn").config, None, noise=0.0).batch
    assert mixed.reward.tolist() == [0, 1, 0, 2] and mixed.discount.tolist() == [0.5, 0.5, 0.5, 0]
    np.testing.assert_allclose(mixed.observation[:, 0], np.where([1, 0, 1, 0], own[0][:, 0], shown[0][:, 0]), 1e-6)


def test_sqils_noise_follows_the_experts_spread_and_keeps_the_change_within_a_step():
    seen = np.float32(np.arange(4000)[:, None] // 2 % 2 * [1, 1000])
    shown = Transition(seen, np.ones(4000, int), np.zeros(4000), np.ones(4000), seen + 1, (), np.zeros(4000))
    step = inputs({}, {}, shown)
    step = type(step)(**vars(step) | {"raw_batch": step.batch, "batches": {"expert": step.batch}})
    mixed = mix_in_the_expert(step, plan_of("dqn").config, None, noise=0.2).batch
    np.testing.assert_allclose((mixed.observation - seen).reshape(-1, 4).std(axis=0), [0.1, 100] * 2, rtol=0.05)
    np.testing.assert_allclose(mixed.next_observation - mixed.observation, 1, atol=1e-3)
    assert (mixed.action == 1).all()


def test_a_mask_of_floats_gets_no_noise():
    values = np.float32([[0], [1]])
    shifts = blur({"action_mask": values, "speed": values}, 5, 0.2, jax.random.key(0))
    assert not shifts["action_mask"].any() and shifts["speed"].all()


def added(add_on, agent, **changes):
    if add_on == "lagrangian":
        env = "teachers:JaxToll" if "env" in changes else "teachers:Toll"
        return {"add": [add_on], "lagrangian_budget": [1.0], "steps": 256} | changes | {"env": env}
    return imitating(add_on, agent, steps=256, **changes)


WAYS = [("gail", "ppo"), ("sqil", "dqn"), ("lagrangian", "ppo"), ("gail", "sac"), ("lagrangian", "sac")]


@pytest.mark.parametrize(("add_on", "agent"), some_of(WAYS, lambda add_on, _: add_on == "sqil"))
@pytest.mark.parametrize("loop", ["compiled", pytest.param("host", marks=pytest.mark.slow)])
def test_each_add_on_resumes_to_the_same_parameters(add_on, agent, loop):
    settings = added(add_on, agent, **{"env": "pure_toys:Cue"} if loop == "compiled" else {})
    whole = train_small(agent, **settings, log_every=128)
    assert any(row.get("time/program") for row in rows_of(whole)) == (loop == "compiled")
    half = train_small(agent, **settings, log_every=128, callbacks=[stop_halfway])
    assert half.env_steps == 128
    assert resume(half, quiet=True).params_sha256 == whole.params_sha256


def stop_halfway(run, row):
    if row["steps"] == 128:
        run.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("add_on", "agent"), WAYS)
def test_each_add_on_trains_with_reverbs_actors(add_on, agent):
    result = train_small(agent, **added(add_on, agent), actors=1)
    assert result.learner_steps > 0 == result.skipped_updates


@pytest.mark.parametrize(
    ("agent", "changes", "words"),
    [
        ("ppo", {"expert": None}, "Add --expert"),
        ("ppo", {"add": []}, "does nothing without an add-on"),
        ("ppo", {"add": ["sqil"]}, "Try gail"),
        ("dqn", {"add": ["gail", "sqil"]}, "only one of them"),
        ("dqn", {"env": "CartPole-v1", "env_args": {}}, "does not match"),
        ("dqn", {"expert": "absent.npz"}, "absent.npz"),
    ],
)
def test_imitation_that_cannot_work_is_refused(agent, changes, words, refused):
    with refused(words):
        train_small(agent, **imitating("gail", agent) | changes)


def test_dagger_learns_from_a_function_that_reads_what_the_student_cannot():
    settings = small("dagger", env="teachers:Glimpse", teacher="teachers:read_the_truth", policy_keys=["sensor"])
    assert main(["train", "dagger", *flags(settings), "--out=run", "--quiet"]) == 0
    assert evaluate("run").mean_return == 8
    assert [load_policy("run")({"sensor": [-1], "truth": [truth]}) for truth in (-1, 1)] == [6, 6]


@pytest.mark.parametrize("env", ["toys:Cue", pytest.param("pure_toys:Cue", marks=pytest.mark.slow)])
def test_dagger_learns_from_a_run_and_then_does_without_it(env):
    teacher = train_small("dqn", env=env, steps=1200, out="teacher")
    student = train_small("dagger", env=env, teacher="teacher", steps=64)
    shutil.rmtree(teacher.folder)
    assert resume(student, steps=400, quiet=True).eval_return == 8


def test_daggers_loss_is_the_likelihood_of_the_teachers_action_and_not_of_its_own():
    agent, seen = plan_of("dagger", normalize_observations=False).agent, np.float32([[1], [-1]])
    params = {"policy": jax.tree.map(lambda leaf: 30 * leaf, agent.groups["policy"].init(jax.random.key(0)))}
    batch = Transition(seen, np.array([0, 1]), np.zeros(2), np.ones(2), seen, {"teacher_action": np.array([1, 0])}, 0)
    odds = np.exp(agent.networks.policy(params["policy"], seen).parts.logits[:, 0])
    loss = agent.objectives["policy"].loss(inputs(params, {}, batch), agent.config, agent.networks).value
    assert loss == pytest.approx(-np.log(odds[[0, 1], [1, 0]] / odds.sum(axis=1)).mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", [{"actors": 1}, {"actors": 2, "replay": "memory"}, {"env": "pure_toys:Cue"}])
def test_a_function_teaches_in_every_loop(way):
    assert train_small("dagger", **way, steps=600).eval_return == 8


@pytest.mark.parametrize(
    ("teacher", "words"),
    [(None, "needs --teacher"), ("teachers:Tired", "memory"), ("teachers:leave", "returned 1"), ("absent", "absent")],
)
def test_a_teacher_that_cannot_teach_is_refused(teacher, words, refused):
    with refused(words):
        train_small("dagger", teacher=teacher)
