"""A run that is stopped, killed or damaged goes on as if it had not been."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import pytest
from kit import (
    CONTINUOUS,
    OFFLINE,
    ONLINE,
    Background,
    cue_dataset,
    flags,
    is_running,
    rows_of,
    small,
    some_of,
    summary_of,
    train_small,
    wait_until,
)

from troupe.experiments import evaluate, resume
from troupe.experiments.storage import checkpoints
from troupe.experiments.storage.run_folder import RunFolder
from troupe.runtime import archives


class SignalsItself(gymnasium.Wrapper):
    """Sends SIGTERM from inside a step, and so in the middle of a round."""

    countdown = None

    def step(self, action):
        if SignalsItself.countdown is not None and next(SignalsItself.countdown) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)


def signalling(name):
    return SignalsItself(gymnasium.make(name, max_episode_steps=40))


class SignalsAtItsFifthRow:
    def __init__(self, folder):
        self.rows = itertools.count(-4)

    def write(self, row):
        if SignalsItself.countdown is not None and next(self.rows) == 0:
            os.kill(os.getpid(), signal.SIGTERM)


EXTRAS = {
    "dqn": {"prioritized": True, "average_decay": 0.9, "learning_rate_schedule": "linear"},
    "ddpg": {"exploration": "ou", "n_step": 3},
    "ppo": {"normalize_observations": True, "core": "gru", "core_size": 4},
    "impala": {"sequence_period": 3},
}


def steps_of(folder):
    return [row["steps"] for row in rows_of(folder)]


def saved(folder):
    return sorted(Path(folder).glob("checkpoints/[0-9]*"))


@pytest.mark.parametrize("agent", some_of([*ONLINE, *OFFLINE], lambda agent: agent in ("dqn", "td3", "ppo")))
def test_a_stopped_and_moved_run_ends_like_an_unbroken_one_from_any_checkpoint(agent, monkeypatch):
    if agent in OFFLINE:
        cue_dataset(continuous=agent == "td3bc")
        settings = {"dataset": "cue.npz", "loggers": [SignalsAtItsFifthRow]}
    else:
        settings = {"env": signalling, "env_args": {"name": "Pendulum-v1" if agent in CONTINUOUS else "CartPole-v1"}}
    settings |= {"steps": 400} | EXTRAS.get(agent, {})
    unbroken = train_small(agent, **settings)
    monkeypatch.setattr(SignalsItself, "countdown", itertools.count(-202))
    with pytest.raises(KeyboardInterrupt, match="troupe resume"):
        train_small(agent, **settings, out="stopped")
    monkeypatch.setattr(SignalsItself, "countdown", None)
    assert 0 < steps_of("stopped")[-1] < 400
    shutil.move("stopped", "moved")
    with Path("moved/metrics.jsonl").open("a") as log:  # as a kill after the checkpoint leaves it
        log.write('{"steps": 390}\n{"steps": 3')
    assert resume("moved", quiet=True).params_sha256 == unbroken.params_sha256
    assert steps_of("moved") == sorted(set(steps_of("moved")))
    assert set(steps_of(unbroken)) <= set(steps_of("moved"))


@pytest.mark.parametrize(
    "replay", some_of(["memory", "reverb"], lambda replay: replay == "memory" or "TROUPE_TEST_KILLS" in os.environ)
)
def test_kills_at_random_moments_never_lose_the_run(replay):
    """TROUPE_TEST_KILLS=20 makes this the full trial. Every other kill lands inside a save."""
    kills, draw = int(os.environ.get("TROUPE_TEST_KILLS", 2)), random.Random(0)
    settings = {"env": "CartPole-v1", "replay": replay, "steps": 6000 * kills + 2000, "prioritized": True, "n_step": 3}
    words = ["train", "dqn", *flags(small("dqn", **settings)), "--checkpoint-seconds", "0.02", "--out", "run"]
    lacks_replay = [False]  # a server's tables are saved after the learner, and a kill may come between
    for kill in range(kills):
        newest = saved("run")[-1:]
        with Background(*(["resume", "run"] if kill else words)) as run:
            run.until(lambda newest=newest: saved("run")[-1:] != newest)
            children = run.descendants()
            time.sleep(draw.uniform(0, 0.3))
            if kill % 2:
                run.until(lambda: any(Path("run/checkpoints").glob(".*.partial")))
        assert run.output.count("warning") == lacks_replay[-1]
        assert bool(children) or replay == "memory"
        wait_until(lambda children=children: not any(map(is_running, children)), 10)
        lacks_replay.append(not (saved("run")[-1] / "replay").is_dir())
    result = resume("run", checkpoint_seconds=100, quiet=True)
    assert steps_of("run") == sorted(set(steps_of("run")))
    assert 0 <= settings["steps"] - 8 - rows_of("run")[-1]["replay/size"] <= 500 * sum(lacks_replay)
    if replay == "memory":
        assert not any(lacks_replay)
        assert result.params_sha256 == train_small("dqn", **settings).params_sha256


@pytest.mark.slow
def test_a_killed_run_with_workers_and_bfloat16_ends_like_an_unbroken_one_without_workers():
    settings = {
        "env": "Pendulum-v1",
        "hidden_sizes": [128, 128],
        "batch_size": 32,
        "products": "bfloat16",
        "steps": 1600,
    }
    words = flags(small("td3", **settings, env_workers=2, checkpoint_seconds=0.02))
    with Background("train", "td3", *words, "--out", "run") as run:
        run.until(lambda: saved("run") and int(saved("run")[-1].name) > 3)
    assert not Path("run/summary.json").exists()
    assert (
        resume("run", checkpoint_seconds=100, quiet=True).params_sha256 == train_small("td3", **settings).params_sha256
    )


@pytest.mark.slow
def test_a_finished_run_goes_on_with_more_steps_devices_and_another_back_end(refused):
    first = train_small("dqn", prioritized=True, keep_checkpoints=2, out="run")
    assert resume("run", quiet=True) == first
    assert resume("run", steps=512, devices=2, replay="reverb", quiet=True).learner_steps > first.learner_steps
    assert resume("run", steps=768, devices=1, quiet=True).env_steps == summary_of("run")["env_steps"] == 768
    assert rows_of("run")[-1]["replay/size"] == 760
    assert [path.name for path in saved("run")] == ["000002", "000003"]
    with refused("seed cannot change"):
        resume("run", seed=1)
    with refused("already taken 768"):
        resume("run", steps=5)
    with refused("tensorbord"):
        resume("run", steps=10**9, loggers="tensorbord")
    assert "steps: 768" in Path("run/config.yaml").read_text()
    with RunFolder("run").locked(), refused("another process is writing"):
        resume("run", steps=1000)


def test_an_environment_that_cannot_be_rebuilt_starts_new_episodes_and_says_so(capsys):
    train_small("dqn", env="toys:Unrepeatable", steps=260, out="run")
    assert resume("run", steps=400, quiet=True).env_steps == 400
    assert "new episodes begin" in capsys.readouterr().err


def test_damage_falls_back_a_full_disk_loses_nothing_and_a_newer_format_says_so(capsys, monkeypatch, refused, trained):
    trained("dqn")
    whole = resume("run", steps=400, quiet=True)
    largest = saved("run")[-1] / "policy.npz"
    largest.write_bytes(bytes(largest.stat().st_size))
    assert evaluate("run").episodes == 10
    assert resume("run", quiet=True).params_sha256 == whole.params_sha256
    assert capsys.readouterr().err.count("is damaged") == 2

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved("run")
    with monkeypatch.context() as patch, refused("the disk is full"):
        patch.setattr(archives, "sync", full)
        resume("run", steps=500, quiet=True)
    assert saved("run") == before
    assert resume("run", quiet=True).env_steps == 500

    Path("run/run.json").write_text(json.dumps({"format": 2}))
    with refused("format 2", "newer Troupe"):
        evaluate("run")


@pytest.mark.parametrize("fails_in", ["training", "evaluation"])
def test_a_failing_environment_does_not_cost_what_was_learned(fails_in, monkeypatch):
    Path("once").touch()
    faulty = {
        "env": "toys:Faulty",
        "env_args": {"fault": "crash", "at": 50 if fails_in == "training" else 99, "while_exists": "once"},
    }
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="last good state is saved"):
        if fails_in == "evaluation":
            patch.setattr("troupe.actors.evaluator.play_episodes", Mock(side_effect=RuntimeError))
        train_small("dqn", **faulty, out="run")
    assert checkpoints.newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]["counts"][0] >= 64
    assert resume("run", quiet=True).env_steps == 256
