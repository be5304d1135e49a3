"""Vector environments: a user's own, and the forms that CartPole and Atari have."""

import contextlib

import gymnasium
import numpy as np
import pytest
import vectors
from kit import small, train_small

from troupe.environments.host.batched import BatchedEnvironment
from troupe.environments.host.calls import Call
from troupe.environments.host.pools import LocalPool
from troupe.environments.specs.reading import Reading
from troupe.environments.suites import atari
from troupe.environments.suites.sources import EnvironmentSource
from troupe.experiments import evaluate, resume, train


def opened(name, count, arguments=(), **source):
    return contextlib.closing(BatchedEnvironment(EnvironmentSource(name, dict(arguments), **source), count, [0]))


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            {"mode": mode, "where": where}
            for mode in ("NextStep", "SameStep", "Disabled")
            for where in ("info", "method")
        ),
        pytest.param({"kind": "AsyncVectorEnv"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_however_it_resets_no_step_is_false_and_masks_and_info_are_the_steps_own(arguments):
    lengths = np.array([2, 3, 4])
    with opened("vectors:walks", 3, arguments, reading=Reading(info=("cost",))) as environment:
        spec = environment.spec
        for step in range(13):
            time = step % lengths
            assert spec.without_mask(environment.observation)[:, 0].tolist() == time.tolist()
            allowed = environment.observation["action_mask"].argmax(axis=1)
            result = environment.step(allowed)
            assert not result.reward.any()  # a masked action pays
            assert spec.without_mask(result.observation)[:, 0].tolist() == (time + 1).tolist()
            assert environment.info["cost"].tolist() == (time + 1).tolist()
            assert result.last().tolist() == (time + 1 == lengths).tolist()
            assert result.discount.tolist() == [time[0] == 0, 1, 1]
        ended = {
            (each.length, each.info["success_rate"], each.info["info/cost"]) for each in environment.take_finished()
        }
        assert ended == {(2, 1, 3), (3, 0, 6), (4, 0, 10)}
        environment.call(Call("lengthen", [9], {}))
        assert spec.without_mask(environment.step(allowed).observation)[:, 1].tolist() == [9, 9, 9]


def test_an_instance_is_learned_from_stays_open_and_is_given_again_to_resume(refused):
    envs, settings = vectors.cues(4), small("ppo", steps=800, out="run", quiet=True)
    settings = {name: value for name, value in settings.items() if name not in ("env", "num_envs", "eval_episodes")}
    assert train("ppo", envs, **settings).episodes == 100
    result = resume("run", env=envs, steps=1600, quiet=True)
    assert (result.episodes, envs.closed) == (200, False)
    assert evaluate("run", env=envs, episodes=3).returns == (8, 8, 8)
    with refused("num_envs is 4", "steps 2"):
        resume("run", env=vectors.cues(2), steps=2000)
    with refused("pass one as env="):
        resume("run", steps=2000)


def test_a_factory_serves_training_and_evaluation(refused):
    with refused("cannot have env_workers"):
        train_small("dqn", env="vectors:cues", env_workers=2)
    assert train_small("dqn", env="vectors:cues", steps=1200).eval_return == 8


def test_a_factory_that_takes_num_envs_may_still_make_single_environments():
    with opened("vectors:single", 3) as environment:
        assert isinstance(environment.pool, LocalPool)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("three_cues", ["vector environment", "argument num_envs"]),
        ("three_whatever_is_asked", ["num_envs=2", "made 3"]),
        ("wrapped_cartpoles", ["reset_mask", "SAME_STEP"]),
        ("mislabelled", ["final_obs"]),
        ("with_listed_info", ["DictInfoToList"]),
    ],
)
def test_what_would_give_false_steps_is_refused(name, words, refused):
    with refused(*words), opened(f"vectors:{name}", 2) as environment:
        for _ in range(30):
            environment.step(np.array([0, 1]))


def test_ataris_threads_show_the_frames_of_instances_also_after_a_reset(monkeypatch):
    with opened("BreakoutNoFrameskip-v4", 2, {"noop_max": 0}) as instances:
        monkeypatch.setitem(gymnasium.spec("BreakoutNoFrameskip-v4").kwargs, "noop_max", 0)
        monkeypatch.setattr(atari, "_ATARI_RULES", (*atari._ATARI_RULES, "noop_max"))
        with opened("BreakoutNoFrameskip-v4", 2, needs_instances=False) as batch:
            assert type(batch.pool) is not type(instances.pool)
            for action in np.random.default_rng(0).integers(4, size=(300, 2)):
                np.testing.assert_array_equal(batch.observation, instances.observation)
                np.testing.assert_equal(batch.step(action)[:3], instances.step(action)[:3])
            ended = batch.take_finished()
            assert ended == instances.take_finished() != []
