"""Pacing, plug-ins, logs and evaluation within one process."""

import json
import struct
from pathlib import Path

import numpy as np
import plugins
import pytest
import toys
from kit import rows_of, train_small
from tensorboardX.proto.event_pb2 import Event

from troupe.agents import build
from troupe.experiments import evaluate, resume
from troupe.experiments.storage.checkpoints import newest_checkpoint


@pytest.mark.parametrize("replay", ["memory", "reverb"])
@pytest.mark.parametrize(
    ("batch_size", "min_size", "ratio", "capacity"),
    [(16, 1, 0.5, 1), (16, 290, 200, 290), (512, 3, 16, 5), (16, 1000, 8, 1000)],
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
        "    return original(step, config, networks) * (1.0 - 2 * (step.progress > 0.4))\n"
    )
    result = train_small(
        "ppo", steps=3200, eval_every=160, eval_episodes=20, loss="spoiler:loss", value_cost=0, gae_lambda=0
    )
    assert evaluate(result, checkpoint="best").mean_return == result.best_eval_return == 8
    assert evaluate(result).mean_return < 6


def test_an_endless_episode_stops_at_the_stated_limit(capsys):
    assert train_small("ppo", env="toys:Endless", eval_max_steps=50).eval_return == 50
    assert "limit of 50 steps" in capsys.readouterr().err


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
