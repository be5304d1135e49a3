"""Runs on environments written in JAX, in which acting, replay and learning are one program."""

import dataclasses
import functools
import signal
from pathlib import Path

import numpy as np
import pytest
from goal_toys import PureLadder
from kit import CONTINUOUS, ONLINE, RAW, Background, cue_dataset, flags, rows_of, small, some_of, train_small

from troupe.agents import build
from troupe.agents.dqn import DQNConfig, make_dqn
from troupe.configs.layers import preset_for
from troupe.experiments import resume, train
from troupe.experiments.loops.compiled.round import RunStreams
from troupe.experiments.loops.compiled.run_batch import RunBatch
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.experiments.training.scoreboard import Counters
from troupe.learners import Loss
from troupe.replay.adders import WindowAdder
from troupe.replay.items import select


def train_compiled(agent, toy="Cue", **changes):
    arguments = {"continuous": True} if agent in CONTINUOUS else {}
    return train_small(agent, **{"env": f"pure_toys:{toy}", "env_args": arguments} | changes)


@pytest.mark.parametrize("agent", some_of(ONLINE, lambda agent: agent == "td3"))
def test_an_agent_learns_compiled(agent):
    assert train_compiled(agent, steps=1600).eval_return > 7


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "settings"), [("r2d2", {"devices": 2}), ("ppo", {"core": "lstm", "core_size": 8})])
def test_a_core_remembers_a_cue_compiled(agent, settings):
    assert train_compiled(agent, "Recall", steps=6000, eval_episodes=40, **settings).eval_return == 1


def reporting(step, config, networks, *, original):
    seen = {"progress": step.progress, "lag": (step.learner_steps - step.batch.version).mean()}
    return original(step, config, networks) + Loss(0.0, seen | {"reward": step.batch.reward.mean()})


@pytest.mark.parametrize(
    ("agent", "settings", "same"),
    [
        pytest.param(
            "impala",
            {"sequence_length": 5, "sequence_period": 2, "batch_size": 3},
            ["learner/lag", "learner/reward"],
            marks=pytest.mark.slow,
        ),
        ("dqn", {"n_step": 3, "samples_per_insert": 7.3, "replay_size": 90}, []),
    ],
)
def test_the_compiled_loop_keeps_the_host_loops_pace_and_schedule(agent, settings, same):
    """Both environments count to 5 whatever is done, and pay the count."""
    settings = settings | {"steps": 203, "log_every": 1000, "loss": reporting, "overlap": False}
    (host,) = rows_of(train_small(agent, env="toys:Counter", env_args={"length": 5, "terminates": True}, **settings))
    (compiled,) = rows_of(train_compiled(agent, "Clock", **settings))
    counts = ["env_steps", "learner_steps", "episodes", "episode_return", "episode_length", "replay/size"]
    for name in [*counts, "learner/progress", *same]:
        assert compiled[name] == pytest.approx(host[name], rel=1e-5), name


def reporting_info(step, config, networks, *, original):
    return original(step, config, networks) + Loss(0.0, {"gap": abs(step.batch.info["time"] - step.batch.reward).max()})


def test_success_and_info_reach_rows_losses_and_callbacks():
    seen = []

    def callback(run, row):
        seen.append(row["steps"])
        return run.stop() if row["steps"] >= 200 else None

    settings = {"info": ["time"], "loss": reporting_info, "callbacks": [callback], "log_every": 100, "steps": 1000}
    result = train_compiled("dqn", "Clock", env_args={"length": 7}, **RAW, **settings)
    row = rows_of(result)[-1]  # its first episodes began in an earlier call
    assert (row["info/time"], row["info_last/time"], row["success_rate"], row["learner/gap"]) == (28, 7, 1, 0)
    assert (seen, result.episodes) == ([100, 200, 200], 4 * 7)  # the last row again, with its evaluation


def test_rows_and_evaluations_come_on_time_while_replay_fills():
    rows = rows_of(train("dqn", "pure_toys:Cue", steps=1200, num_envs=4, log_every=100, eval_every=200, quiet=True))
    assert [(row["steps"], "eval_return" in row) for row in rows] == [(100 * n, n % 2 == 0) for n in range(1, 13)]


def starting_at(monkeypatch, steps):
    """A run whose counters say that it has taken these steps, which would take hours."""
    counters = functools.partial(Counters, env_steps=steps, logged_at=steps, evaluated_at=steps)
    monkeypatch.setattr("troupe.experiments.training.scoreboard.Counters", counters)


def test_exploration_does_not_start_again_after_2_to_the_32_steps_of_each_environment(monkeypatch):
    lap = 4 * 2**32
    starting_at(monkeypatch, lap - 1604)
    rows = rows_of(train_compiled("dqn", steps=lap + 1000, log_every=2000, eval_episodes=0))
    assert rows[-1]["env_steps"] == lap + 1000
    assert rows[-1]["episode_return"] > 7  # random play earns 4


@pytest.mark.slow
def test_random_numbers_do_not_repeat_after_2_to_the_32_steps_of_each_environment(monkeypatch):
    monkeypatch.setattr(RunStreams, "of", functools.partial(lambda of, _, devices: of([0], devices), RunStreams.of))
    returns = []
    for start in (0, 0, 4 * 2**32):
        starting_at(monkeypatch, start)
        result = train_small("dqn", env="pure_faults:Dice", steps=start + 60, eval_episodes=0)
        returns.append(rows_of(result)[-1]["episode_return"])
    assert returns[0] == returns[1] != returns[2]


def test_a_compiled_policy_takes_only_allowed_actions():
    assert train_compiled("dqn", "Masked").eval_return == 5


def test_a_killed_and_an_interrupted_run_end_like_an_unbroken_one_however_rounds_are_grouped(monkeypatch):
    settings = {"env": "pure_toys:Cue", "steps": 12_000, "prioritized": True, "n_step": 3, "replay_size": 333}
    settings = small("dqn", **settings, learning_rate_schedule="linear", devices=2)

    def newest():
        return sorted(Path("run").glob("checkpoints/[0-9]*"))[-1:]

    with Background("train", "dqn", *flags(settings), "--checkpoint-seconds", "0.001", "--out", "run") as run:
        run.until(lambda: len(rows_of("run")) > 5)
    assert not Path("run/summary.json").exists()
    killed_at = newest()
    with Background("resume", "run") as run:
        run.until(lambda: newest() != killed_at)
        run.process.send_signal(signal.SIGINT)
        assert run.wait() != 0
    assert "troupe resume" in run.output
    assert "warning" not in run.output
    resumed = resume("run", checkpoint_seconds=100, quiet=True)
    monkeypatch.setattr(RunBatch, "_adapt", lambda *_: None)
    unbroken = train("dqn", **settings, log_every=777, quiet=True)
    assert (resumed.params_sha256, resumed.episodes) == (unbroken.params_sha256, unbroken.episodes)


def test_a_run_goes_on_with_other_devices_and_keeps_its_replay(capsys):
    first = train_compiled("dqn", "Clock", n_step=1, out="run")
    assert resume("run", steps=512, devices=2, quiet=True).learner_steps > first.learner_steps
    assert rows_of("run")[-1]["replay/size"] == 512
    assert "new ones begin" in capsys.readouterr().err


def items_of(run, agent="dqn", **settings):
    """As the host reads them from the run's last checkpoint, in no order."""
    table = build(agent, **{"env": "pure_toys:Clock", "discount": 0.5} | settings).table()
    table.restore(newest_checkpoint(Path(run, "checkpoints")).path / "replay")
    items, keys, _ = table.sample(50 * table.size())
    return select(items, np.unique(keys, return_index=True)[1])


@pytest.mark.slow
def test_replay_goes_from_the_device_to_other_devices_and_ages_out_there():
    """Each step pays its time, and an episode has 5."""
    settings = {"n_step": 2, "prioritized": True, "replay_size": 200, "min_replay_size": 32}
    train_compiled("dqn", "Clock", steps=120, out="run", **settings)
    for steps, devices, oldest_version in ((160, 2, 0), (168, 2, 0), (400, 2, 1)):
        resume("run", steps=steps, devices=devices, quiet=True)
        items = items_of("run", **settings)
        time = items.observation[:, 0] + 1
        assert items.size == min(steps - 8, 200) and (items.version.min() > 0) == oldest_version
        assert items.reward.tolist() == np.where(time < 5, time + 0.5 * (time + 1), 5).tolist()
        assert items.next_observation[:, 0].tolist() == np.minimum(time + 1, 5).tolist()


def test_frames_that_are_stored_once_come_back_as_their_stacks():
    train_compiled(
        "dqn", "Film", steps=64, n_step=1, image_torso="flatten", stack_axes={"observation/stack": 0}, out="run"
    )
    items = items_of("run", env="pure_toys:Film", n_step=1)
    times = items.reward[:, None] + np.arange(-3, 1)
    assert (items.next_observation["stack"][..., 0, 0] == np.maximum(times, 0)).all()
    assert (items.observation["stack"][..., 0, 0] == np.maximum(times - 1, 0)).all()


def test_demonstrations_take_their_share_of_each_compiled_batch(capsys):
    cue_dataset()
    settings = {"demonstrations": "cue.npz", "demonstration_share": 0.25, "n_step": 1, "epsilon_end": 1, "steps": 400}
    result = train_compiled("dqn", loss=reporting, log_every=1000, **RAW, **settings)
    assert rows_of(result)[-1]["learner/reward"] == pytest.approx(0.25 * 1 + 0.75 * 0.5, abs=0.05)
    assert rows_of(result)[-1]["time/program"] and not capsys.readouterr().err


class Overpays(PureLadder):
    def step(self, key, rung, action):
        rung, step = super().step(key, rung, action)
        return rung, step._replace(reward=step.reward + 7 * (rung == 3))


def test_compiled_hindsight_refuses_rewards_that_compute_reward_does_not_give(refused):
    with refused("paid -40 for a step where its compute_reward gives -47"):
        train_small("dqn", env=lambda: Overpays(), hindsight=1, eval_episodes=0)


class JudgesInPython(PureLadder):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal > 99)


def test_nan_from_an_environment_is_named_with_its_step_and_the_last_good_state_is_kept(refused):
    with refused("pure_toys:Clock", "step 30", "the reward is NaN", "last good state is saved"):
        train_compiled("dqn", "Clock", env_args={"length": 99, "nan_at": 30}, n_step=1, out="run")
    checkpoint = newest_checkpoint(Path("run/checkpoints"))
    saved = checkpoint.read("training")
    assert saved["counters"]["env_steps"] == 29 * 4
    assert saved["learner"]["counts"].tolist() == [40, 0, 0]
    table = build("dqn", "toys:Counter", n_step=1, discount=0.5).table()  # the host reads a compiled run's replay
    table.restore(checkpoint.path / "replay")
    assert table.size() == 29 * 4
    assert np.unique(table.sample(2000).items.reward).tolist() == list(range(1, 30))


def test_a_loss_that_stays_nan_ends_a_compiled_run(refused):
    with refused("updates in a row were skipped", "last good state is saved"):
        train_compiled("dqn", loss="plugins:nan_from_update_20", max_skipped_updates=10, steps=10_000)


def test_replay_that_cannot_fit_the_device_is_refused_before_any_is_made(refused):
    with refused("does not fit the device", "Lower replay_size to under"):
        train_compiled("dqn", replay_size=10**12, out="run")
    assert not Path("run").exists()


def with_own_adder(config: DQNConfig, spec):
    agent = make_dqn(config, spec)
    return dataclasses.replace(agent, table=dataclasses.replace(agent.table, adder=lambda items: WindowAdder(items)))


@pytest.mark.parametrize(
    ("agent", "settings", "cause"),
    [
        (with_own_adder, {}, "own adder"),
        ("dqn", {"num_envs": 3, "devices": 2}, "num_envs 3"),
        ("dqn", {"env": lambda: JudgesInPython(), "hindsight": 1, "eval_episodes": 0}, "JAX cannot trace"),
    ],
    ids=["adder", "devices", "goals"],
)
def test_what_cannot_be_compiled_trains_in_the_host_loop_and_says_why(agent, settings, cause, capsys):
    assert (
        train(agent, quiet=True, **small("dqn", **{"env": "pure_toys:Cue", "steps": 96} | settings)).learner_steps > 0
    )
    warning = capsys.readouterr().err
    assert cause in warning
    assert "host loop" in warning


def test_a_gymnax_task_has_the_preset_of_its_twin():
    assert preset_for("dqn", "gymnax/CartPole-v1").values == preset_for("dqn", "CartPole-v1").values != {}


@pytest.mark.slow
@pytest.mark.parametrize("agent", [name for name in ONLINE if name not in ("crossq", "simba", "xqc")])
def test_every_agent_learns_a_gymnax_task_with_its_preset(agent):
    """Random play earns about -1,200 on Pendulum, and 22 on CartPole. The agents left out would take minutes."""
    task, score = ("Pendulum-v1", -250) if agent in CONTINUOUS else ("CartPole-v1", 200)
    steps = {"steps": 10_000} if agent == "td3" else {}  # which has no preset for the task
    assert train(agent, f"gymnax/{task}", **steps, loggers=[], eval_every=0, quiet=True).eval_return > score
