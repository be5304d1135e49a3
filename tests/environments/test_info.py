import json

import gymnasium
import jax
import numpy as np
import pytest
import worlds
from batches import play
from kit import CONTINUOUS, ONLINE, RAW, plan_of, rows_of, train_small

from troupe.agents import build
from troupe.cli.main import main
from troupe.configs.run import RunConfig
from troupe.environments.episodes.info import InfoReader
from troupe.environments.opening import open_environment
from troupe.environments.specs.checks import BadValueError
from troupe.experiments import evaluate, resume
from troupe.learners import Loss

KEYS = ["cost", "last", "parts/heat"]
EPISODE = {"info/cost": 10, "info_last/cost": 4, "info/last": 7, "info_last/last": 7}
EPISODE |= {"info/parts/heat": 2, "info_last/parts/heat": 0.5}


@pytest.fixture
def reporting():
    opened = []

    def reporting(info=KEYS, env="worlds:Reporting", workers=0, **arguments):
        run = RunConfig(env=env, env_args=arguments, info=tuple(info), env_workers=workers)
        opened.append(open_environment(run, 3, [0]))
        return opened[-1]

    yield reporting
    for environment in opened:
        environment.close()


def checks_the_cost(step, config, networks, original):
    """The reward is twice the cost at every step, and so over any discounted steps."""
    error = abs(step.batch.reward - 2 * step.batch.info["cost"]).max()
    return original(step, config, networks) + Loss(0.0, {"error": error, "cost": step.batch.info["cost"].mean()})


def test_each_step_and_each_episode_has_its_info(reporting, capfd):
    environment = reporting()
    for time in (1, 2, 3, 4):
        play(environment, 1)
        np.testing.assert_equal(environment.info, {"cost": time, "last": 7 * (time == 4), "parts/heat": 0.5})
    assert [each.info for each in environment.take_finished()] == [EPISODE | {"success_rate": 0}] * 3
    assert "warning" not in capfd.readouterr().err


def test_workers_give_each_environment_its_own_info(reporting, capfd):
    local, spread = reporting([*KEYS, "draw"]), reporting([*KEYS, "draw"], workers=2)
    for _ in range(4):
        play(local, 1), play(spread, 1)
        assert len(set(local.info["draw"])) == 3
        np.testing.assert_equal(spread.info, local.info)
    assert spread.take_finished() == local.take_finished() != []
    assert "warning" not in capfd.readouterr().err


def test_envpool_reports_its_info_and_its_success(reporting):
    environment = reporting(["elapsed_step"], "envpool/CartPole-v1")
    play(environment, 30)
    assert (episodes := environment.take_finished())
    assert [each.info["info/elapsed_step"] for each in episodes] == [sum(range(each.length + 1)) for each in episodes]
    environment = reporting([], "envpool/FetchReach-v4", max_episode_steps=2)
    play(environment, 2)
    assert [list(each.info) for each in environment.take_finished()] == [["success_rate"]] * 3


def test_an_episode_that_is_rebuilt_keeps_its_sums(reporting):
    original, rebuilt = reporting(), reporting()
    play(original, 3)
    assert rebuilt.restore(original.state())
    play(rebuilt, 1)
    assert rebuilt.take_finished()[0].info["info/cost"] == 10


@pytest.mark.parametrize(
    ("key", "arguments", "words"),
    [
        ("costs", {}, ["step 4", "no 'costs'", "Did you mean cost?"]),
        ("name", {}, ["step 1", "info['name'] is 'x'"]),
        ("parts", {}, ["info['parts'] is {'heat'"]),
        ("cost", {"cost": [1, 2]}, ["info['cost'] is [1, 2]"]),
        ("cost", {"cost": float("nan")}, ["info['cost'] is nan"]),
    ],
)
def test_a_key_that_is_missing_or_no_number_is_named(key, arguments, words, reporting, refused):
    with refused("worlds:Reporting", *words):
        play(reporting([key], **arguments), 4)


@pytest.mark.parametrize("is_evaluation", [False, True])
@pytest.mark.parametrize("steps", [{1}, {2, 3, 4, 6, 7, 8}, {1, 2, 3}, {4}, {4, 7, 8}], ids=str)
def test_a_key_that_comes_and_goes_is_refused(steps, is_evaluation):
    """The key comes at these steps of two episodes of four."""
    reader = InfoReader(["speed"], "toy", strict=not is_evaluation)
    with pytest.raises(BadValueError, match=r"'speed' at some steps and not at others.*every step"):
        for step in range(1, 9):
            reader.read(0, {"speed": 1.0} if step in steps else {}, last=step % 4 == 0)


def test_a_run_stops_at_the_step_that_lacks_a_key(reporting, refused):
    with refused("worlds:Reporting", "step 2", "'early' at some steps"):
        play(reporting(["early"]), 8)


def test_a_misspelt_key_is_refused_even_if_no_episode_ends(reporting, refused):
    with refused("no 'costs'", "Did you mean cost?"):
        play(reporting(["costs"], "awkward:Endless"), 1000)


@pytest.mark.parametrize(
    ("env", "arguments"),
    [("Flagged", {}), ("batch", {"make": "Flagged"}), ("batch", {"make": "Flagged", "mode": "SameStep"})],
)
def test_a_flag_named_success_counts_too(env, arguments, reporting):
    play(environment := reporting([], f"awkward:{env}", **arguments), 4)
    assert [each.info for each in environment.take_finished()] == [{"success_rate": 1}] * 3


def test_a_success_that_cannot_be_read_is_not_counted_as_a_failure(reporting, refused):
    with refused("success", "'yes'"):
        play(reporting([], "awkward:Flagged", key="is_success", flags=[False, False, False, "yes"]), 4)
    play(environment := reporting([], "awkward:Flagged", flags="wxyz"), 4)
    assert [each.info for each in environment.take_finished()] == [{}] * 3


def test_info_is_refused_for_a_dataset_and_named_where_a_loss_lacks_it(refused):
    with refused("datasets", "'cost'"):
        train_small("bc", dataset="any.npz", info=["cost"])
    with refused("--info KEY"):
        _ = build("dqn", "CartPole-v1", loss=checks_the_cost).plan.step


@pytest.mark.parametrize("agent", ONLINE)
def test_every_agents_items_grow_by_the_named_keys_alone(agent):
    settings = {"env": "worlds:Reporting", "env_args": {"continuous": agent in CONTINUOUS}}
    plain, named = (plan_of(agent, info=info, **settings).tables.blank for info in ([], ["cost"]))
    assert named.info["cost"].shape == named.reward.shape
    assert len(jax.tree.leaves(named)) == len(jax.tree.leaves(plain)) + 1


def test_success_and_info_reach_the_logs_the_loss_and_eval_and_survive_a_resume(refused, capsys):
    settings = {"env": "worlds:Reporting", "env_args": {"failures_say_so": False}, "info": KEYS, "n_step": 3}
    train_small("dqn", **settings, **RAW, loss=checks_the_cost, steps=128, log_every=64, eval_episodes=80, out="run")
    resume("run", steps=256, quiet=True)
    rows = rows_of("run")
    assert [{name: row[name] for name in EPISODE} for row in rows] == [EPISODE] * len(rows)
    assert (rows[0]["success_rate"], rows[-1]["eval_success_rate"], rows[-1]["eval_info/cost"]) == (0.25, 0.25, 10)
    assert rows[-1]["learner/error"] < 1e-5 < 1 < rows[-1]["learner/cost"]
    capsys.readouterr()
    assert main(["eval", "run", "--json", "--episodes=80"]) == 0
    assert json.loads(capsys.readouterr().out)["success_rate"] == 0.25
    elsewhere = evaluate("run", env="worlds:World", episodes=80)
    assert (elsewhere.success_rate, elsewhere.info) == (None, {}), "what it lacks is not shown as 0"
    with refused("info cannot change"):
        resume("run", info=["cost"])


@pytest.mark.slow
def test_actor_processes_carry_info_and_honour_masks():
    settings = {"env": "worlds:MaskedAndReporting", "info": ["cost"], "eval_every": 32, "log_every": 32}
    result = train_small("ppo", **settings, actors=1, steps=128, out="run")
    rows = rows_of("run")
    assert result.eval_return == 0
    for prefix in ("", "eval_"):
        seen = [
            (row[f"{prefix}success_rate"], row[f"{prefix}info/cost"]) for row in rows if f"{prefix}info/cost" in row
        ]
        assert set(seen) == {(1, 10)}


@pytest.mark.parametrize("count", [None, 2])
def test_an_actor_stores_the_discounted_sum_of_a_transitions_steps(count, refused):
    same_step = gymnasium.vector.AutoresetMode.SAME_STEP
    env = (
        gymnasium.vector.SyncVectorEnv([worlds.Reporting] * 2, autoreset_mode=same_step)
        if count
        else worlds.Reporting()
    )
    settings = {"n_step": 2, "discount": 0.5, "reward_clip": 1, "min_replay_size": 1, "samples_per_insert": 1000}
    parts = build("dqn", env, info=["cost", "last"], hidden_sizes=[4], **settings)
    table = parts.table()
    actor = parts.actor(parts.learner(table), table, num_envs=count)
    observation, _ = env.reset(seed=0)
    for _ in range(5):
        observation, *outcome, info = env.step(actor.select_action(observation))
        with refused("info['cost']", "Give observe the info"):
            actor.observe(observation, *outcome)
        actor.observe(observation, *outcome, info)
        observation = env.reset()[0] if outcome[1] is True else observation
    info = table.sample(200).items.info
    assert set(zip(info["cost"].tolist(), info["last"].tolist(), strict=True)) == {(2, 0), (3.5, 0), (5, 3.5), (4, 7)}
