"""`--share-torso` and `--core` for off-policy agents."""

import dataclasses

import jax
import numpy as np
import pytest
from kit import (
    CONTINUOUS,
    RAW,
    cue_dataset,
    flags,
    plan_of,
    rows_of,
    small,
    some_of,
    summary_of,
    train_small,
)
from paper import inputs

from troupe.cli.main import main
from troupe.experiments import load_policy, resume
from troupe.learners import Loss
from troupe.learners.sgd_step import Batches, SGDStep

RECURRENT = {"core": "gru", "core_size": 8, "sequence_length": 4, "burn_in": 2}


def test_sac_learns_from_pixels_through_one_torso():
    settings = small("sac", env="toys:PixelCue", env_args={"continuous": True}, steps=1200, critic_learning_rate=2e-3)
    assert main(["train", "sac", *flags(settings), "--share-torso", "--out=run", "--quiet"]) == 0
    assert summary_of("run")["eval_return"] > 7
    params = load_policy("run").params()
    assert ["convolution" in str(params[group].keys()) for group in ("torso", "policy", "critic")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("agent", "toys"),
    some_of([*((agent, "toys") for agent in CONTINUOUS), ("sac", "pure_toys")], lambda _, toys: toys == "pure_toys"),
)
def test_a_continuous_policy_remembers_a_cue(agent, toys):
    task = {"env": f"{toys}:Recall", "env_args": {"continuous": True}, "critic_learning_rate": 5e-3}
    task |= {"n_step": 5} if agent == "d4pg" else {}  # its default; with 1, its critic stays blind to the cue
    result = train_small(agent, **task, **RECURRENT, steps=4000, prioritized=True, eval_episodes=20)
    assert result.eval_return > 0.9


def random_items(plan, count):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: (1.3 * random.random((count, *leaf.shape))).astype(leaf.dtype), plan.tables.blank)


def test_a_loss_sees_n_step_transitions_between_the_features_that_an_actor_had():
    plan = plan_of("td3", **RECURRENT, **RAW, n_step=3)
    agent, batch = plan.agent, random_items(plan, 1)
    last = np.array([[0, 0, 0, 1, 0, 0]], bool)
    batch = batch._replace(last=last, first=np.roll(last, 1), discount=np.ones((1, 6), np.float32))
    following = np.where(last[..., None], batch.next_observation, np.roll(batch.observation, -1, axis=1))
    batch = batch._replace(next_observation=following)
    params = {name: group.init(jax.random.key(0)) for name, group in agent.groups.items()}
    step = inputs(params, {}, batch)
    prepared = agent.schedule.prepare(step, agent.config, agent.networks)
    around = agent.objectives["critic"].around
    seen = around(lambda step, _: Loss(step.batch), dataclasses.replace(step, batch=prepared.batch), None).value

    r = batch.reward[0]
    np.testing.assert_allclose(seen.reward, [r[2] + r[3] / 2, r[3], r[4] + r[5] / 2, r[5]], rtol=1e-6)
    np.testing.assert_allclose(seen.discount, [0.25, 0.5, 0.25, 0.5])
    policy, state, acted = plan.policy(np.zeros(1), [0], evaluating=True), batch.state, []

    def decide(observation, state):
        return policy.decide(params, observation, state, np.zeros(2, np.uint32), np.zeros(2))

    for time in range(6):
        action, _, state = decide(batch.observation[:, time], policy.restarted(state, batch.first[:, time]))
        acted.append((action[0], decide(batch.next_observation[:, time], state).action[0]))
    now, then = np.swapaxes(acted, 0, 1)
    np.testing.assert_allclose(agent.networks.policy(params["policy"], seen.observation), now[2:], atol=1e-6)
    np.testing.assert_allclose(
        agent.networks.policy(params["policy"], seen.next_observation), then[[3, 3, 5, 5]], atol=1e-6
    )


@pytest.mark.parametrize("agent", CONTINUOUS)
def test_only_the_critics_train_the_torso_and_only_they_read_the_privileged_part(agent):
    plan = plan_of(agent, env="robots:Privileged", env_args={"action": "box"}, **RECURRENT, prioritized=True)
    assert [name for name, each in plan.agent.objectives.items() if "torso" in each.groups] == ["critic"]
    assert plan.blank_step  # which refuses a policy that reads what it must not
    step, items = SGDStep(plan.agent, None), jax.tree.map(lambda leaf: leaf[None], random_items(plan, 4))
    state = jax.eval_shape(step.init, np.zeros(2, np.uint32))
    *_, priorities = jax.eval_shape(step, state, Batches(items, np.ones((1, 4), "f"), None, np.float32(0)))
    assert priorities.shape == (1, 4)
    widths = {leaf.shape[0] for leaf in jax.tree.leaves(state.params["critic"]) if leaf.ndim == 2}
    features = plan.config.hidden_sizes[0] + 8
    assert features + 2 + 1 + (agent == "simba") in widths


@pytest.mark.slow
def test_a_users_loss_and_a_mask_work_behind_a_core():
    task = {"env": "toys:Spaces", "env_args": {"observation": "masked"}, "loss": {"critic": "plugins:scaled"}}
    result = train_small("sac", **task, **RECURRENT, random_steps=0)
    assert result.learner_steps > 0 == result.skipped_updates


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [{}, {"env": "pure_toys:Cue"}, {"actors": 2, "replay": "memory"}, {"devices": 2}], ids=str
)
def test_a_resumed_recurrent_run_ends_as_an_unbroken_one(way):
    settings = (
        RECURRENT | way | {"env_args": {"continuous": True}, "overlap": False}
    )  # a run's end waits for its updates
    train_small("ddpg", **settings, exploration="ou", steps=256, out="run")
    whole = train_small("ddpg", **settings, exploration="ou", steps=512)
    assert resume("run", steps=512, quiet=True).params_sha256 == whole.params_sha256


@pytest.mark.slow
def test_a_core_learns_through_reverbs_actors():
    result = train_small("sac", env="toys:Recall", **RECURRENT, actors=1, steps=6000, eval_episodes=20, out="run")
    assert result.eval_return == 1 and rows_of("run")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"core": "lstm", "share_torso": False}, "one core, for policy and critics"),
        ({"core": "lstm", "sequence_length": 5}, "a multiple of sequence_length (5)"),
        ({"core": "transfomer"}, "Did you mean transformer?"),
        ({"core": "transformer", "core_size": 6}, "a multiple of its 4 heads"),
        ({"core": "haiku:Linear"}, "must be an hk.RNNCore"),
        ({"core": "gru", "demonstrations": "cue.npz"}, "without a core"),
        (
            {"share_torso": True, "env": "robots:Privileged", "value_keys": ["privileged_state"]},
            "Add state to value_keys",
        ),
    ],
)
def test_what_cannot_work_is_named(settings, words, refused):
    cue_dataset(continuous=True)
    with refused(words):
        train_small("sac", **settings)
