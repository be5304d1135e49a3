"""Pacing, plug-ins, logs and evaluation within one process."""

import json
import signal
import struct
from pathlib import Path

import lessons
import numpy as np
import plugins
import pytest
import toys
from kit import cue_dataset, rows_of, some_of, summary_of, train_small
from tensorboardX.proto.event_pb2 import Event

from troupe.actors.evaluator import play_episodes
from troupe.agents import build
from troupe.cli.commands import Eval
from troupe.configs.layers import Layer
from troupe.experiments import evaluate, resume, train
from troupe.experiments.storage.checkpoints import newest_checkpoint


@pytest.mark.parametrize("replay", some_of(["memory", "reverb"], lambda replay: replay == "memory"))
@pytest.mark.parametrize(
    ("batch_size", "min_size", "ratio", "capacity"),
    [(16, 1, 0.5, 1), (16, 290, 200, 290), (512, 3, 16, 5)],
)
def test_no_sizes_hang_and_the_ratio_holds(replay, batch_size, min_size, ratio, capacity):
    sizes = {
        "batch_size": batch_size,
        "min_replay_size": min_size,
        "samples_per_insert": ratio,
        "replay_size": capacity,
    }
    result = train_small("dqn", replay=replay, steps=300, n_step=1, **sizes)
    assert result.env_steps == 300
    assert result.learner_steps == max((300 - min_size) * ratio // (8 * batch_size), 0) * 8


def test_overlap_changes_when_actors_get_parameters_but_not_the_work_done():
    results = [train_small("td3", overlap=overlap) for overlap in (True, False)]
    assert results[0].learner_steps == results[1].learner_steps == 112
    assert results[0].params_sha256 != results[1].params_sha256


@pytest.mark.slow
def test_a_users_loss_network_optimiser_environment_and_logger_work_together():
    own = {
        "loss": plugins.scaled,
        "network": plugins.torso,
        "optimizer": plugins.optimizer,
        "loggers": [plugins.FileLogger],
    }
    result = train_small(
        "dqn", env=toys.Cue, loss_settings={"scale": 3}, prioritized=True, devices=2, steps=1600, **own
    )
    assert evaluate(result).mean_return == 8
    assert rows_of(result)[-1]["learner/scale"] == 3
    assert json.loads((result.folder / "mine.json").read_text()) == rows_of(result)
    parts = build("dqn", config=result.folder / "config.yaml")
    (table := parts.table()).restore(newest_checkpoint(result.folder / "checkpoints").path / "replay")
    priorities = table.sample(1000).probabilities
    assert len(np.unique(priorities)) > 100


def test_a_diverged_run_stops_with_its_last_good_state_saved(refused):
    with refused("updates in a row were skipped", "last good state is saved"):
        train_small("dqn", loss="plugins:nan_from_update_20", max_skipped_updates=10, out="run")
    saved = newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]
    assert saved["counts"][0] - saved["counts"][1] == 20
    assert np.isfinite(saved["params"]["q"]).all()
    assert evaluate("run").episodes == 10


def test_a_run_stops_at_its_target_and_keeps_its_best_policy():
    result = train_small("ppo", steps=100_000, eval_every=64, target_return=8, out="run")
    assert result.reached_target
    assert result.env_steps < 5000
    assert rows_of(result)[-1]["eval_return"] == result.eval_return == 8
    assert resume("run", quiet=True) == result


def test_the_best_checkpoint_is_that_of_the_best_evaluation():
    Path("spoiler.py").write_text(
        "def loss(step, config, networks, original):\n"
        "    policy = networks.unroll(step.params['network'], step.batch).policy\n"
        "    wrong = policy.log_prob(1 * (step.batch.observation[..., 0] < 0))\n"
        "    return original(step, config, networks) - 100 * (step.progress > 0.4) * wrong.mean()\n"
    )
    result = train_small("ppo", steps=1600, eval_every=160, eval_episodes=20, loss="spoiler:loss")
    assert evaluate(result, checkpoint="best").mean_return == result.best_eval_return == 8
    assert evaluate(result).mean_return < 6


def test_a_run_with_no_update_gives_no_score_and_goes_on_with_more_steps(refused):
    with refused("before its first update", "troupe resume run --steps"):
        train_small("dqn", min_replay_size=300, out="run")
    assert not Path("run/summary.json").exists()
    assert not any("eval_return" in row for row in rows_of("run"))
    assert resume("run", steps=400, quiet=True).learner_steps > 0


def test_episodes_that_are_cut_at_the_limit_are_counted_wherever_their_score_is(capsys):
    result = train_small("ppo", env="toys:Endless", eval_max_steps=50, out="run")
    assert (result.eval_return, result.eval_cut_episodes) == (50, 4)
    assert rows_of("run")[-1]["eval_cut_episodes"] == summary_of("run")["eval_cut_episodes"] == 4
    assert "limit of 50 steps" in capsys.readouterr().err
    Eval(episodes=3, json=True)(["run"], Layer({}))
    assert json.loads(capsys.readouterr().out)["cut_episodes"] == 3
    Eval(episodes=3)(["run"], Layer({}))
    assert "3 of them had not ended" in capsys.readouterr().out


def test_an_episode_that_ends_by_itself_at_the_limit_is_not_cut(capsys):
    assert train_small("ppo", eval_max_steps=8).eval_cut_episodes == 0
    assert "warning" not in capsys.readouterr().err


def test_rows_evaluations_and_callbacks_come_on_time_while_replay_fills():
    seen = []
    settings = {"steps": 1200, "log_every": 100, "eval_every": 200, "eval_episodes": 1, "loggers": []}
    result = train("dqn", "CartPole-v1", callbacks=[lambda run, row: seen.append(row["steps"])], quiet=True, **settings)
    assert [row["steps"] for row in rows_of(result)] == seen
    assert [steps // 100 for steps in seen] == list(range(1, 13))
    assert [row["steps"] // 200 for row in rows_of(result) if "eval_return" in row] == list(range(1, 7))


def test_rows_and_evaluations_come_on_time_on_a_dataset():
    cue_dataset()
    rows = rows_of(train_small("bc", dataset="cue.npz", steps=60, log_every=20, eval_every=30))
    assert [(row["steps"], "eval_return" in row) for row in rows] == [(20, False), (30, True), (40, False), (60, True)]


def test_with_actors_rows_and_evaluations_come_while_replay_fills():
    def stop_once_evaluated(run, row):
        if run.evaluation:
            run.stop()

    sizes = {"steps": 10**8, "min_replay_size": 10**7, "replay_size": 10**7, "log_every": 100, "eval_every": 200}
    settings = {"env": "toys:Endless", "eval_max_steps": 5, "callbacks": [stop_once_evaluated]}
    first = next(row for row in rows_of(train_small("dqn", actors=1, **sizes, **settings)) if "eval_return" in row)
    assert (first["learner_steps"], first["eval_cut_episodes"]) == (0, 4)
    assert 200 <= first["eval_steps"] <= first["steps"]


def test_by_default_rows_come_while_replay_fills_and_at_the_end_of_each_rollout():
    assert [row["steps"] for row in rows_of(train_small("dqn", steps=400))][:4] == [4, 8, 12, 16]
    assert [row["steps"] for row in rows_of(train_small("ppo", steps=64))] == [16, 32, 48, 64]


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("dqn", {"prioritized": True, "n_step": 3, "min_replay_size": 100}),
        ("dqn", {"env": "goal_toys:Ladder", "hindsight": 2, "min_replay_size": 100}),
        ("ppo", {"sequence_length": 16, "normalize_observations": True}),
    ],
)
def test_how_often_a_run_logs_and_evaluates_changes_no_weight(agent, settings):
    often = train_small(agent, log_every=12, eval_every=100, **settings)
    assert [row["steps"] for row in rows_of(often)] == sorted({*range(12, 256, 12), 100, 200, 256})
    assert often.params_sha256 == train_small(agent, log_every=256, **settings).params_sha256


def test_new_settings_of_evaluation_score_the_best_policy_anew(refused):
    train_small("ppo", env=lessons.Paid, env_args={"pay": 5}, steps=64, out="run")
    with refused("has finished", "troupe eval"):
        resume("run", eval_env_args={"pay": 2})
    assert resume("run", steps=128, eval_env_args={"pay": 2}, quiet=True).best_eval_return == 2


def test_a_resume_without_evaluation_reports_no_score():
    first = train_small("ppo", steps=64, out="run")
    result = resume("run", steps=128, eval_episodes=0, quiet=True)
    assert (result.eval_return, summary_of("run")["eval_return"]) == (None, None)
    assert result.best_eval_return == first.eval_return


def test_an_evaluation_that_a_signal_cuts_short_is_made_on_the_resume(monkeypatch):
    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return play_episodes(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("troupe.actors.evaluator.play_episodes", signalled)
        train_small("ppo", eval_every=96, log_every=96, out="run")
    resume("run", quiet=True)
    assert [(row["steps"], "eval_return" in row) for row in rows_of("run")] == [(96, True), (192, True), (256, True)]


def test_tensorboard_and_wandb_get_every_row_once(monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train_small("ppo", loggers=["tensorboard", "wandb"], out="run")
    resume("run", steps=512, loggers=["tensorboard"], quiet=True)
    data, events = next(Path("run/tensorboard").iterdir()).read_bytes(), []
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    assert [event.step for event in events[1:]] == [row["steps"] for row in rows_of("run")]
    assert {value.tag for value in events[-1].summary.value} == rows_of("run")[-1].keys()
    assert b"learner/gradient_norm" in next(Path("run/wandb").glob("offline-*/*.wandb")).read_bytes()


def test_a_run_that_fails_at_its_first_step_leaves_its_folder_free(refused):
    with refused("NaN"):
        train_small("dqn", env="toys:Faulty", env_args={"fault": "nan", "at": 1}, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("batches", [1, 4])
def test_the_first_batch_is_at_the_peak_rate_and_none_at_zero(batches):
    result = train_small("ppo", steps=16 * batches, log_every=16, learning_rate_schedule="linear", learning_rate=0.01)
    logged = [row["learner/learning_rate"] for row in rows_of(result) if "learner/learning_rate" in row]
    assert logged[0] == pytest.approx(0.01)
    assert logged[-1] > 0.002
