"""A run writes only into its own folder, deletes only its own files, and says how it ended."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from kit import cue_dataset, rows_of, summary_of, train_small

from troupe.cli.main import main
from troupe.experiments import record, resume
from troupe.experiments.storage import saver
from troupe.experiments.storage.changes import read_changes
from troupe.experiments.storage.run_folder import RunFolder


def at_step(steps, action):
    """A callback that does this once."""
    left = [action]

    def callback(run, row):
        if row["steps"] >= steps and left:
            left.pop()()

    return callback


def test_a_failed_run_is_marked_until_it_goes_on_and_a_stopped_one_is_not(refused):
    with refused("ZeroDivisionError"):
        train_small("ppo", callbacks=[at_step(64, lambda: 1 / 0)], out="run")
    assert "ZeroDivisionError" in RunFolder("run").read_failure()
    with pytest.raises(KeyboardInterrupt):
        resume("run", callbacks=[at_step(128, lambda: os.kill(os.getpid(), signal.SIGTERM))], quiet=True)
    with refused("tensorbord"):
        resume("run", callbacks=[], loggers="tensorbord")
    assert (RunFolder("run").read_failure(), RunFolder("run").read_summary()) == (None, None)
    assert resume("run", callbacks=[], quiet=True).env_steps == 256
    assert RunFolder("run").read_failure() is None


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("when", ["at a row", "in a save"])
def test_a_run_whose_folder_is_deleted_stops_and_leaves_the_next_run_there_alone(when, monkeypatch, refused, trained):
    trained("ppo", out="other")
    write_tree, done = saver.write_tree, []

    def replace():
        shutil.rmtree("run")
        shutil.copytree("other", "run")

    def replace_once_written(folder, name, tree):
        write_tree(folder, name, tree)
        if name == "training" and not done:
            done.append(replace())

    if when == "in a save":
        monkeypatch.setattr(saver, "write_tree", replace_once_written)
    settings = {"checkpoint_seconds": 1e-6, "keep_checkpoints": 1, "loggers": ["tensorboard"], "log_every": 32}
    with refused("the folder run", "deleted while in use"):
        train_small("ppo", callbacks=[at_step(64, replace)] if when == "at a row" else [], out="run", **settings)
    assert contents("run") == contents("other")


@pytest.mark.parametrize("replay", ["memory", pytest.param("reverb", marks=pytest.mark.slow)])
def test_a_run_follows_its_folder_when_that_is_renamed(replay, capsys):
    def rename():
        os.rename("run", "moved")
        Path("run/.reverb/0/mine").mkdir(parents=True)

    callbacks = [at_step(128, rename), at_step(192, lambda: os.kill(os.getpid(), signal.SIGTERM))]
    with pytest.raises(KeyboardInterrupt, match=r"troupe resume \S*moved`"):
        train_small("dqn", replay=replay, callbacks=callbacks, loggers=["tensorboard"], out="run")
    assert set(contents("run")) == {".reverb", ".reverb/0", ".reverb/0/mine"}
    result = resume("moved", callbacks=[at_step(0, lambda: os.rename("moved", "again"))], quiet=True)
    assert (result.folder.name, summary_of("again")["env_steps"]) == ("again", 256)
    assert rows_of("again")[-1]["replay/size"] == 248
    assert not Path("moved").exists()
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("content", ["{", "[]", '{"error": "lost"}', '{"format": 1}'])
def test_a_damaged_record_is_named_and_one_of_a_newer_format_asks_for_an_upgrade(content, refused):
    assert RunFolder(".").read_failure() is None
    Path("failure.json").write_text(content)
    assert "failure.json is damaged" in RunFolder(".").read_failure()
    Path("changes.json").write_text(content)
    with refused("changes.json is damaged", "you may delete it"):
        read_changes(RunFolder("."))
    Path("changes.json").write_text('{"format": 3}')
    with refused("format 3", "reads up to 2", "Upgrade"):
        read_changes(RunFolder("."))


def test_a_resume_deletes_no_file_of_the_users():
    train_small("ppo", steps=32, loggers=["tensorboard"], keep_checkpoints=1, out="run")
    names = ["tensorboard/notes", "tensorboard/mine/events.out.tfevents.1.host", "checkpoints/.git/HEAD"]
    names += ["checkpoints/0/notes", "checkpoints/backup/.hidden/notes"]
    for name in [*names, "checkpoints/000001/policy.onnx"]:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("mine")
    resume("run", steps=64, quiet=True)
    mine = {name for name, content in contents("run").items() if content == b"mine"}
    assert mine == {*names, "checkpoints/000001.kept/policy.onnx"}
    assert list(contents("run/checkpoints/000001.kept")) == ["policy.onnx"]
    assert len(list(Path("run/tensorboard").glob("events.*"))) == 1


def test_a_run_that_fails_at_its_start_removes_only_its_own_files(refused):
    def logger(folder):
        (folder / "notes").write_text("mine")

    with refused("needs a method write"):
        train_small("ppo", loggers=["tensorboard", logger], out="run")
    assert contents("run") == {"notes": b"mine"}


@pytest.mark.parametrize(("agent", "field"), [("bc", "dataset"), ("dqn", "demonstrations")])
def test_data_may_move_with_its_run_or_alone_but_may_not_change(agent, field, refused):
    Path("project").mkdir()
    cue_dataset("project/cue.npz")
    train_small(agent, steps=100, out="project/runs/first", **{field: "project/cue.npz"})
    os.rename("project", "moved")
    run = "moved/runs/first"
    resume(run, steps=200, quiet=True)
    os.rename("moved/cue.npz", "elsewhere.npz")
    with refused("does not exist", f"--{field}"):
        resume(run, steps=300)
    cue_dataset("moved/cue.npz", expert_share=0.5)
    with refused("content differs"):
        resume(run, steps=300, **{field: "moved/cue.npz"})
    resume(run, steps=300, quiet=True, **{field: "elsewhere.npz"})
    assert rows_of(run)[-1]["steps"] == 300


def test_a_replaced_dataset_is_refused_and_a_run_that_kept_no_hash_takes_the_new_place_of_its_data(refused, capsys):
    cue_dataset()
    cue_dataset("other.npz", expert_share=0.5)
    train_small("bc", dataset="cue.npz", steps=20, out="run")
    before = contents("run")
    shutil.copy("other.npz", "cue.npz")
    assert (main(["resume", "run", "--steps", "40"]), contents("run")) == (1, before)
    assert "cue.npz is not the dataset that this run has learned from" in capsys.readouterr().err
    cue_dataset()
    Path("run/data.json").unlink(missing_ok=True)
    with refused("content differs"):
        resume("run", steps=40, dataset="other.npz")
    os.rename("cue.npz", "moved.npz")
    assert resume("run", steps=40, dataset="moved.npz", quiet=True).learner_steps == 40


def test_a_minari_dataset_is_known_by_its_episodes(refused, trained):
    source = trained("ppo", out="source")
    record(source, dataset="cue-v0", episodes=4)
    train_small("bc", dataset="cue-v0", steps=20, out="run")
    os.rename("minari/cue-v0", "kept")
    record(source, dataset="cue-v0", episodes=4, seed=1)
    with refused("content differs"):
        resume("run", steps=40)
    assert resume("run", steps=40, dataset="kept", quiet=True).learner_steps == 40
