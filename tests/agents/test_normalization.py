"""Running statistics of observations and rewards."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
from kit import CONTINUOUS, cue_dataset, rows_of, small, some_of, train_small
from paper import inputs

from troupe.agents import dqn, ppo
from troupe.agents.addons.reward_scaling import SequenceEnds, scale_rewards
from troupe.experiments import export_policy, load_policy, resume, train
from troupe.learners import Group, Loss, Prepared
from troupe.networks import Statistics
from troupe.networks.statistics import normalize_observation
from troupe.replay import Trajectory

FAR = np.array([[49.99], [50.01]], np.float32)


@pytest.mark.parametrize("agent", some_of(["r2d2", "td3", "ppo", "bc"], lambda agent: agent == "td3"))
def test_statistics_reach_the_actor_the_loaded_policy_and_the_export(agent):
    settings = {"env": "tasks:FarCue", "env_args": {"continuous": agent in CONTINUOUS}, "steps": 1600}
    if agent == "bc":
        near = cue_dataset()
        np.savez("far.npz", **near | {key: 50 + near[key] / 100 for key in ("observations", "next_observations")})
        settings |= {"dataset": "far.npz", "steps": 200}
    result = train_small(agent, normalize_observations=True, log_every=400, **settings)
    assert result.eval_return > 7
    assert agent == "bc" or rows_of(result)[-1]["episode_return"] > 5.5  # exploring; random play earns 4

    exported = jax.export.deserialize(bytearray(Path(export_policy(result)).read_bytes()))
    best, policy = [3, 5] if agent in CONTINUOUS else [5, 6], load_policy(result)
    np.testing.assert_allclose(np.ravel([policy(each) for each in FAR]), best, atol=0.3)
    if agent != "r2d2":  # whose export takes a state too
        np.testing.assert_allclose(np.ravel([exported.call(each) for each in FAR]), best, atol=0.3)


def spread_seen(step, config, networks, *, original):
    seen = {"now": abs(step.batch.observation).max(), "next": abs(step.batch.next_observation).max()}
    return original(step, config, networks) + Loss(0.0, seen)


@pytest.mark.parametrize(("agent", "steps"), [("ppo", 16), ("impala", 16), ("dqn", 60)])
def test_the_first_update_already_sees_normalised_observations(agent, steps):
    result = train_small(agent, env="tasks:FarCue", normalize_observations=True, loss=spread_seen, steps=steps)
    row = rows_of(result)[-1]
    assert 0.5 < row["learner/now"] < 2.5
    assert 0.5 < row["learner/next"] < 2.5


def make_counting_dqn(config: dqn.DQNConfig, spec):
    def prepare(step, config, networks):
        return Prepared(step.batch, {"batches": step.params["batches"] + 1}, {"seen": step.batch.observation.std()})

    base = dqn.make_dqn(config, spec)
    groups = {**base.groups, "batches": Group(lambda _: 0.0)}
    return dataclasses.replace(base, groups=groups, schedule=dataclasses.replace(base.schedule, prepare=prepare))


def test_an_agent_of_ones_own_is_normalised_before_its_prepare_step_and_resumes():
    result = train(make_counting_dqn, quiet=True, **small("dqn", env="tasks:FarCue", normalize_observations=True))
    row = rows_of(resume(result, steps=300, quiet=True))[-1]
    assert row["learner/seen"] == pytest.approx(1, abs=0.1)
    assert row["learner/observation_std"] == pytest.approx(0.01, rel=0.1)


def make_name_taken(config: dqn.DQNConfig, spec):
    base = dqn.make_dqn(config, spec)
    return dataclasses.replace(base, groups={**base.groups, "statistics": Group(lambda _: 0.0)})


def test_an_agent_that_has_taken_the_name_of_the_statistics_is_refused(refused):
    with refused("normalize_observations", "'statistics'"):
        train(make_name_taken, quiet=True, **small("dqn", normalize_observations=True))


def test_a_mask_of_floats_allows_the_same_actions_once_normalised():
    masks = np.array([[1, 1, 0], [1, 0, 0]], np.float32)
    statistics = {"action_mask": Statistics.start((3,)).update(masks)}
    np.testing.assert_array_equal(normalize_observation(statistics, {"action_mask": masks})["action_mask"] > 0, masks)


def test_rewards_are_divided_by_the_deviation_of_all_discounted_returns_so_far():
    config, blank = ppo.PPOConfig(discount=0.5), np.zeros((1, 4))
    first = np.array([[True, False, True, False]])

    def normalized(rewards, statistics):
        batch = Trajectory(blank, blank, np.array([rewards]), blank, first, first, blank, (), (), ())
        prepared = scale_rewards(
            inputs({"returns": statistics, "sequence_ends": SequenceEnds.start(1)}, {}, batch), config, None
        )
        return prepared.batch.reward[0], prepared.params["returns"]

    rewards, statistics = normalized([2.0, 4.0, -2.0, 1.0], Statistics.start())
    np.testing.assert_allclose(rewards, np.array([2, 4, -2, 1]) / np.std([2, 5, -2, 0]), rtol=1e-5)
    rewards, _ = normalized([8.0, 0.0, 0.0, 2.0], statistics)
    np.testing.assert_allclose(rewards, np.array([8, 0, 0, 2]) / np.std([2, 5, -2, 0, 8, 4, 0, 2]), rtol=1e-5)
    assert normalized([3.0, 1.5, 3.0, 1.5], Statistics.start())[0].tolist() == [10] * 4  # equal returns: the clip


@pytest.mark.parametrize("agent", some_of(["dqn", "ppo"], lambda agent: agent == "dqn"))
def test_a_faint_cue_on_a_bright_background_is_learned_once_each_pixel_is_normalised(agent):
    settings = {"env": "tasks:FaintPixelCue", "steps": 2400, "normalize_observations": True, "image_torso": "flatten"}
    assert train_small(agent, **settings).eval_return < 6.5
    result = train_small(agent, per_pixel_statistics=True, **settings)
    assert result.eval_return > 7.5

    images = np.full((2, 12, 12, 1), 200, np.uint8)
    images[0, 4:7, 1:4] = images[1, 4:7, 7:10] = 201
    exported = jax.export.deserialize(bytearray(Path(export_policy(result)).read_bytes()))
    assert list(load_policy(result)(images)) == [exported.call(each) for each in images] == [5, 6]


def test_pixels_are_not_normalised_alone(refused):
    with refused("per_pixel_statistics", "normalize_observations"):
        train_small("dqn", env="toys:PixelCue", per_pixel_statistics=True, normalize_observations=False)


def make_watched_ppo(config: ppo.PPOConfig, spec):
    def watching(name):
        return lambda step, config, networks: Prepared(step.batch, metrics={name: step.batch.observation.std()})

    return ppo.make_ppo(config, spec).extend(prepare=watching("second")).extend(prepare=watching("first"))


def test_steps_added_to_an_actor_critic_see_normalised_observations_and_change_nothing():
    settings = small("ppo", env="tasks:FarCue", normalize_observations=True)
    watched, plain = (rows_of(train(agent, quiet=True, **settings))[-1] for agent in (make_watched_ppo, "ppo"))
    assert watched["learner/first"] == watched["learner/second"] == pytest.approx(1, abs=0.1)
    for name in ("learner/observation_std", "learner/loss"):
        assert watched[name] == pytest.approx(plain[name], rel=1e-3)
