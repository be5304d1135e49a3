"""What stops a run on the host stops one on an environment written in JAX, wherever that is stepped."""

import numpy as np
import pytest
from kit import RAW, rows_of, train_small

from troupe.actors.rollouts import open_for_rollouts
from troupe.agents import build
from troupe.configs.run import RunConfig
from troupe.environments.opening import open_environment


def evaluated(env, **settings):
    plan = build("dqn", env, hidden_sizes=[], dueling=False, **RAW, **settings).plan
    return plan.evaluator(2)({"q": np.zeros(plan.layouts["q"].size, np.float32)}, [0])


def in_training(arguments):
    train_small("dqn", env="pure_faults:Strays", env_args=arguments, eval_episodes=0)


def in_evaluation(arguments):
    evaluated("pure_faults:Strays", env_args=arguments)


def in_a_pool(arguments):
    environment = open_environment(RunConfig(env="pure_faults:Strays", env_args=arguments), 2, [0])
    return [environment.step(np.zeros(2, np.int32)) for _ in range(5)]


def in_an_actor(arguments):
    parts = build("dqn", "pure_faults:Strays", env_args=arguments, hidden_sizes=[], replay_size=2000)
    with parts.table() as table:
        actor = parts.actor(parts.learner(table), table, num_envs=2, automatic=False)
        actor.roll_out(open_for_rollouts(parts.plan.run, 2, [0], parts.spec), 5, 0)


@pytest.mark.parametrize("play", [in_training, in_evaluation, in_a_pool, in_an_actor])
def test_an_observation_outside_its_space_stops_the_run(play, refused):
    with refused("pure_faults:Strays (environment 0, step 4): observation", "too large", "Discrete(4)"):
        play({})


@pytest.mark.parametrize(
    ("space", "value", "at", "words"),
    [
        ("bytes", 300, 2, ["too large", "uint8"]),
        ("bytes", -1, 2, ["too small", "uint8"]),
        ("bytes", 0.5, 2, ["not whole", "uint8"]),
        ("offset", 0, 0, ["too small", "start=1"]),
        ("choice", 1.5, 1, ["not whole"]),
        ("choice", np.nan, 1, ["NaN"]),
        ("switches", 2, 3, ["too large", "MultiBinary"]),
    ],
)
def test_a_value_that_its_space_cannot_hold_is_named_with_its_step(space, value, at, words, refused):
    with refused(f"step {at})", *words):
        in_a_pool({"space": space, "value": value, "at": at})


def test_whole_numbers_of_any_type_fit_a_space_of_bytes():
    assert in_a_pool({"space": "bytes", "value": 255.0, "at": 2})[1].observation.tolist() == [[255, 255]] * 2


def test_success_is_seen_under_its_other_name():
    row = rows_of(train_small("dqn", env="pure_faults:Succeeds", steps=64, log_every=99))[-1]
    assert (row["success_rate"], row["eval_success_rate"]) == (1, 1)


@pytest.mark.parametrize(("key", "value", "rate"), [("is_success", float("inf"), 0), ("success", [1, 1], None)])
def test_a_flag_that_is_not_one_finite_number_is_no_success(key, value, rate):
    assert evaluated("pure_faults:Succeeds", env_args={"key": key, "value": value}).success_rate == rate


def test_evaluation_counts_the_episodes_that_it_cut_and_none_that_ended_at_its_limit():
    for most, cut in [(4, 4), (5, 0)]:
        assert train_small("dqn", env="pure_faults:Dice", steps=64, eval_max_steps=most).eval_cut_episodes == cut


@pytest.mark.parametrize(("factory", "wrapper"), [("centered", "Centered"), ("normalized", "NormalizeObservation")])
def test_a_wrapper_whose_statistics_every_episode_would_wipe_is_refused(factory, wrapper, refused):
    with refused(f"wrapped in {wrapper}", "every episode", "--normalize-observations"):
        build("dqn", f"pure_faults:{factory}")


def test_an_environments_own_mean_and_a_wrapper_without_state_are_no_running_statistics():
    assert evaluated("pure_faults:estimates").lengths == (5, 5)
