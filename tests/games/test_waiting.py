"""An agent that sits out some steps is credited with what it was paid meanwhile."""

import contextlib
import shutil

import jax
import numpy as np
import pytest
from kit import ROOT, rows_of, small, some_of, train_small

from troupe.actors.rollouts import open_for_rollouts
from troupe.agents import Parts
from troupe.agents.building.plan import plan_run
from troupe.agents.teams.steps import member_steps
from troupe.configs.layers import Layer, settle
from troupe.configs.run import RunConfig
from troupe.environments.opening import open_environment
from troupe.experiments import evaluate, load_policy, resume
from troupe.replay.items import concatenate, select

BAKER_LEARNS = {"teams": {"baker": "baker", "till": "till"}, "fixed_teams": {"till": "random"}}


def bakers_steps(env, **env_args):
    """Return the baker's steps in 60 steps of play. They are stored in sequences of three, so most span two."""
    settings = small("impala", env=env, env_args=env_args, num_envs=1, sequence_length=3, batch_size=1, **BAKER_LEARNS)
    run, config = settle("impala", [Layer(settings)])
    parts = Parts(plan_run(run, config))
    table = parts.table()
    actor = parts.actor(parts.learner(table), table, num_envs=1, automatic=False)
    with contextlib.closing(open_for_rollouts(run, 1, [0], parts.spec)) as environment:
        actor.roll_out(environment, 60, 0)
        actor.flush()
    items = concatenate([table.sample(1).items for _ in range(table.size())])
    steps, is_real = jax.device_get(member_steps(items, parts.agent.networks.teams["baker"].team))
    own = select(steps._replace(state=None), is_real)
    parts = (own.observation, own.action, own.reward, own.discount, own.first, own.last, own.next_observation)
    return np.stack(parts, axis=1).tolist()


@pytest.mark.parametrize(
    ("game", "more"), [("Baker", {}), ("Baker", {"till": "waits"}), ("ParallelBaker", {})], ids=str
)
def test_a_step_runs_from_an_agents_move_to_its_next_with_the_pay_between(game, more):
    steps = bakers_steps(f"awkward_games:{game}", **more)
    assert len(steps) == 30 and {first[1] for first in steps[::2]} == {0, 1}
    for first, second in zip(steps[::2], steps[1::2], strict=True):
        bakes = first[1]
        assert first == [0, bakes, 8 if bakes else 2, 1, True, False, 3 + 5 * bakes]
        assert second == [3 + 5 * bakes, second[1], 0, 0, False, True, 4 + 5 * bakes]


def test_an_agent_that_is_away_at_a_time_limit_bootstraps_from_its_latest_observation():
    steps = bakers_steps("awkward_games:ParallelBaker", max_cycles=2)
    assert {tuple(step) for step in steps} == {(0, 0, 2, 1, True, True, 1), (0, 1, 8, 1, True, True, 6)}


CASES = [
    ("dqn", "Baker", {}),
    ("ppo", "ParallelBaker", {}),
    ("ppo", "Baker", {"core": "gru", "core_size": 4, "central_value": True}),
    ("r2d2", "ParallelBaker", {}),
    ("sac", "Baker", {"actors": 1}),
    ("dqn", "ParallelBaker", {"replay": "reverb"}),
]


@pytest.mark.parametrize(("agent", "game", "more"), some_of(CASES, lambda *case: case == CASES[0]), ids=str)
def test_the_baker_learns_to_bake(agent, game, more):
    result = train_small(agent, env=f"awkward_games:{game}", **BAKER_LEARNS, **more, steps=2400)
    assert result.eval_return == 8 and load_policy(result)["baker"](0) == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mixer": "vdn"}, "a mixer has no value for an agent that waits"),
        pytest.param({"info": ["cost"]}, "--info would miss the steps", marks=pytest.mark.slow),
    ],
)
def test_a_wait_that_cannot_be_credited_is_refused(settings, words, refused):
    with refused(words):
        train_small("dqn", env="awkward_games:Baker", **BAKER_LEARNS, **settings)


@pytest.mark.parametrize(
    ("till", "words"), [("leaves", "it is unclear whether the game is over"), ("stays", "a move of its was lost")]
)
def test_an_ending_that_disagrees_with_acting_is_refused(till, words, refused):
    run = RunConfig(agent="dqn", env="awkward_games:Baker", env_args={"till": till})
    with contextlib.closing(open_environment(run, 1, [0])) as environment, refused(words):
        for _ in range(2):
            environment.step(environment.spec.blank_action(1))


STORED = ROOT / "tests" / "data" / "format-3-waiting" / "runs"  # their replay has no place for a waiting agent's move


def test_a_stored_run_whose_agents_never_wait_resumes_with_its_replay():
    before = rows_of(shutil.copytree(STORED / "dqn-latecomers", "run"))[-1]
    resume("run", steps=before["steps"] + 32, quiet=True)
    assert rows_of("run")[-1]["replay/size"] == before["replay/size"] + 32


@pytest.mark.slow
def test_a_stored_run_whose_agents_wait_still_plays_and_can_start_a_new_run(refused):
    shutil.copytree(STORED / "dqn-baker", "run")
    assert evaluate("run", episodes=2).mean_return == 8
    with refused("start a new one with --init-from"):
        resume("run", steps=128, quiet=True)
    new = train_small("dqn", env="awkward_games:Baker", **BAKER_LEARNS, init_from="run", hidden_sizes=[4], steps=96)
    assert new.learner_steps
