"""An environment written in JAX works wherever a host one does."""

import contextlib

import numpy as np
import pytest
from kit import RAW, rows_of, small, train_small
from pure_envs import Count
from pure_toys import Cue

from troupe.actors.rollouts import open_for_rollouts
from troupe.agents import build
from troupe.configs.run import RunConfig
from troupe.environments.opening import open_environment
from troupe.experiments import evaluate, load_policy, record, train


def test_a_pool_plays_its_unfinished_episodes_again_from_their_seeds():
    run, actions = RunConfig(env="pure_toys:Cue"), np.random.default_rng(0).integers(2, size=(12, 3), dtype=np.int32)
    first, second = (open_environment(run, 3, [seed]) for seed in (0, 1))
    rewards = [first.step(action).reward for action in actions[:5]]
    assert second.restore(first.state()) and 0 < np.mean(rewards) < 1
    for action in actions[5:]:
        np.testing.assert_equal(first.step(action), second.step(action))


def test_a_pool_steps_only_the_rows_that_it_is_given():
    pool = open_environment(RunConfig(env="pure_envs:Count"), 3, [0]).pool
    assert pool.step([2, 0], np.array([0, 1])).discount.tolist() == [1, 0]
    assert pool.step([1, 2], np.array([0, 0])).observation[:, 0].tolist() == [1, 2]


def test_a_run_is_evaluated_recorded_and_loaded_but_not_filmed(refused):
    run = train_small("dqn", env="pure_toys:Cue", steps=1600)
    assert evaluate(run, episodes=23).returns == (8.0,) * 23
    assert evaluate(run, episodes=2, env_args={"max_episode_steps": 3}).lengths == (3, 3)
    record(run, "cue.npz", episodes=3)
    recorded = np.load("cue.npz")
    assert recorded["rewards"].tolist() == [1] * 24 and recorded["truncations"].sum() == 3
    assert load_policy(run)(np.array([1.0], np.float32)) == 6
    with refused("pure_toys:Cue", "has no render(state)"):
        evaluate(run, video="cue.gif")


def test_evaluation_sums_info_counts_success_and_cuts_long_episodes():
    parts = build(
        "dqn",
        "pure_envs:Goal",
        env_args={"length": 600},
        info=["time", "costs/fuel"],
        hidden_sizes=[],
        dueling=False,
        **RAW,
    )
    plan, size = parts.plan, parts.plan.layouts["q"].size
    play = plan.evaluator(3)
    waits = play({"q": np.zeros(size, np.float32)}, [0])  # of equal values, the first action is taken
    assert waits.lengths == (600,) * 3
    assert waits.info == {
        "success_rate": 0,
        "info/time": 600 * 601 / 2,
        "info_last/time": 600,
        "info/costs/fuel": 1200,
        "info_last/costs/fuel": 2,
    }
    ends = play({"q": np.arange(size, dtype=np.float32)}, [0])
    assert (ends.lengths, ends.success_rate) == ((1, 1, 1), 1)


def test_an_episode_of_one_step_reports_no_success_unless_its_environment_does():
    plan = build("dqn", "pure_envs:Count", env_args={"length": 1}, hidden_sizes=[], dueling=False, **RAW).plan
    played = plan.evaluator(2)({"q": np.zeros(plan.layouts["q"].size, np.float32)}, [0])
    assert (played.lengths, played.info) == ((1, 1), {})


def test_build_takes_an_instance_and_workers_are_refused(refused):
    assert build("dqn", Count()).spec.num_actions == 2
    for name in ("gymnax/CartPole-v1", "pure_envs:Count"):
        with refused(name, "--env-workers"):
            train("dqn", name, env_workers=1, quiet=True)


def test_one_instance_serves_a_whole_batch_and_its_evaluation():
    assert train_small("dqn", env=Cue(), steps=1600).eval_return == 8


def test_observation_keys_and_missing_info_are_handled_as_on_the_host(refused):
    kept = build("ppo", "jumanji/Maze-v0", observation_keys=["agent_position/row"]).spec.observation
    assert {key: list(part) for key, part in kept.items() if key != "action_mask"} == {"agent_position": ["row"]}
    with refused("no 'tim'", "Did you mean time"):
        build("dqn", "pure_envs:Count", info=["tim"])


@contextlib.contextmanager
def acting(agent, **settings):
    kept = {key: value for key, value in small(agent, **settings).items() if not key.startswith(("eval", "log"))}
    parts = build(agent, **kept)
    with parts.table() as table:
        actor = parts.actor(parts.learner(table), table, num_envs=2, automatic=False)
        yield actor, open_for_rollouts(parts.plan.run, 2, [0], parts.spec), table


def test_rollouts_of_any_length_are_one_program_and_join_into_whole_items():
    settings = {"env": "pure_toys:Clock", "info": ["time"], "n_step": 2, "min_replay_size": 1}
    with acting("dqn", **settings) as (actor, environments, table):
        for steps in (4, 1, 3, 3):
            actor.roll_out(environments, steps, actor.env_steps)
        actor.flush()
        assert environments._compiled._cache_size() == 1
        assert (table.env_steps, table.size()) == (22, 20)
        items = table.sample(200).items
    time = items.observation[:, 0]
    assert set(time) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(items.reward, time + 1 + 0.5 * (time + 2) * (time < 4))
    np.testing.assert_array_equal(items.discount, 0.25 * (time < 3))
    finished = environments.take_finished()
    assert [each[1:4] for each in finished] == [(15, 5, {"success_rate": 1, "info/time": 15, "info_last/time": 5})] * 4


def test_nan_in_a_rollout_is_named_with_its_step_and_never_reaches_the_table(refused):
    with acting("dqn", env="pure_toys:Clock", env_args={"nan_at": 4}) as (actor, environments, table):
        with refused("pure_toys:Clock (environment 0, step 4): the reward is NaN"):
            actor.roll_out(environments, 9, 0)
        actor.flush()
        assert table.size() == 0


@pytest.mark.slow
def test_distributed_actors_learn_from_compiled_rollouts():
    settings = {"env": "pure_toys:Recall", "core": "gru", "core_size": 8, "steps": 6000, "eval_episodes": 40}
    result = train_small("ppo", **settings, sequence_length=8, actors=1, eval_every=2000)
    assert result.eval_return == pytest.approx(1)
    assert any(row.get("episode_length") == 3 for row in rows_of(result))
