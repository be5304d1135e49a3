"""What was learned is saved whatever else has failed, under any path, and an error keeps its cause."""

import ctypes
import json
import os
import re
import shutil
import signal
import threading
import time
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from disks import fill, small_disk
from kit import ROOT, Background, flags, latest, rows_of, small, some_of, train_small

from troupe.agents import build
from troupe.environments import EnvironmentSpec, Space
from troupe.experiments import evaluate, load_policy, resume
from troupe.experiments.storage import checkpoints
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.experiments.storage.run_folder import RunFolder, saved_in
from troupe.experiments.storage.saver import Saver
from troupe.replay.memory import MemoryTable
from troupe.replay.reverb.table import ReverbTable
from troupe.runtime import interrupts

AWKWARD = "Project [2026]/p[lr=3] *{a,b} \\ 'q' \"r\" $x"


def updates_in(folder):
    return newest_checkpoint(Path(folder, "checkpoints")).read("training")["learner"]["counts"][0]


@pytest.mark.parametrize("replay", ["memory", pytest.param("reverb", marks=pytest.mark.slow)])
def test_any_legal_path_holds_a_run(replay, capsys):
    train_small("dqn", replay=replay, out=AWKWARD)
    resume(AWKWARD, steps=1600, quiet=True)
    assert (evaluate(AWKWARD).mean_return, rows_of(AWKWARD)[-1]["replay/size"]) == (8, 1592)
    assert "warning" not in capsys.readouterr().err


def test_a_run_that_format_1_saved_under_brackets_opens():
    shutil.copytree(ROOT / "tests/data/format-1-brackets", "p[lr=3]")
    assert not Path("p[lr=3]/checkpoints/000001/policy/manifest.ocdbt").exists()
    assert evaluate("p[lr=3]").mean_return == json.loads(Path("p[lr=3]/summary.json").read_text())["eval_return"] == 8
    resume("p[lr=3]", steps=2000, quiet=True)
    assert rows_of("p[lr=3]")[-1]["replay/size"] == 1992


def test_the_learner_is_on_disk_before_a_large_table_and_outlasts_its_failure(monkeypatch, capsys, trained):
    trained("dqn")
    seen = []

    def fail(table, folder):
        seen.append(updates_in("run"))
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryTable, "saves_quickly", lambda table: False)
        patch.setattr(MemoryTable, "_save", fail)
        second = resume("run", steps=512, keep_checkpoints=1, quiet=True)
    assert seen == [second.learner_steps]
    assert re.search("but not replay: .*Input/output error", capsys.readouterr().err)
    assert resume("run", steps=600, quiet=True).learner_steps > second.learner_steps
    assert "000001's is used" in capsys.readouterr().err
    assert latest("replay/size") == 248 + 88
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["000003"]


def most_allocated_by(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_table_is_saved_and_restored_within_a_quarter_more_memory():
    spec = EnvironmentSpec(Space.of("Box", (500,), np.float32), Space.of("Discrete", (), np.int64, 0, 1))
    parts = build("dqn", spec, replay_size=25_000, hidden_sizes=[8])
    with parts.table() as table:
        items = jax.tree.map(lambda leaf: np.stack([leaf] * 100), table.packer.blank)
        for _ in range(250):
            table.insert(items)
        size = table.size() * table.packer.stored_bytes  # 100 MB
        assert most_allocated_by(table.save, "table") < 0.25 * size
    with parts.table() as table:
        assert most_allocated_by(table.restore, "table") < 1.25 * size
        assert table.size() == 25_000


def test_a_save_that_cannot_be_read_back_does_not_push_out_one_that_can(monkeypatch, refused):
    trees, saver = {"policy": {"w": np.ones(3)}, "training": {}}, Saver(RunFolder("."), keep=1)
    saver.save(trees, None)
    with monkeypatch.context() as patch, refused("could not be read back"):
        patch.setattr(np, "savez", lambda path, **_: path.write_bytes(b"PK"))
        saver.save({**trees, "policy": {"w": np.zeros(3)}}, None)
    assert [path.name for path in Path("checkpoints").iterdir()] == ["000001"]
    assert newest_checkpoint(Path("checkpoints")).read("policy")["w"].tolist() == [1, 1, 1]


def test_a_reader_gets_a_whole_checkpoint_while_the_run_replaces_them(capsys):
    saver, reading = Saver(RunFolder("."), keep=1), threading.Event()

    def keep_saving():
        while not reading.is_set():
            saver.save({"policy": {"w": np.ones(100_000)}, "training": {}}, None)

    saver.save({"policy": {"w": np.ones(100_000)}, "training": {}}, None)
    (thread := threading.Thread(target=keep_saving)).start()
    real = checkpoints.Checkpoint.__init__

    def slowly(checkpoint, path, only=""):
        while only and path.exists() and path.name < "000004":  # so that it goes just as it is opened
            time.sleep(0.001)
        real(checkpoint, path, only)

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoints.Checkpoint, "__init__", slowly)
            assert all(newest_checkpoint(Path("checkpoints"), "policy").read("policy")["w"].all() for _ in range(30))
    finally:
        reading.set()
        thread.join()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("steps", "cause"), some_of([(64, "cut short"), (1600, "No space left|cut short")], lambda steps, _: steps == 64)
)
def test_a_full_disk_under_the_server_is_named_and_leaves_nothing_partial(steps, cause, monkeypatch, capsys):
    """Reverb itself reports only a file that outgrows its buffer."""
    real, on_disk_first = ReverbTable._save, []

    def save(table, folder):
        on_disk_first.append(saved_in(Path("run/checkpoints")))
        return real(table, folder)

    monkeypatch.setattr(ReverbTable, "_save", save)
    with small_disk("disk", 1) as disk, Background("replay", "--port", "0", "--out", disk) as server:
        address = server.until(lambda: re.search(r"127.0.0.1:\d+", server.output))[0]
        fill(disk)
        result = train_small("dqn", replay=address, out="run", steps=steps)
        assert re.search(f"but not replay: .*({cause})", capsys.readouterr().err)
        assert updates_in("run") == result.learner_steps > 0
        assert on_disk_first == [[Path("run/checkpoints/000001")]]
        server.until(lambda: not list(disk.glob("replay-*/*")))
    assert not list(Path("run/checkpoints").glob("*/.*"))


class SlowReset(toys.Cue):
    """Is sent SIGTERM in a reset that would take a minute. In C, Python's handlers do not get to run."""

    resets, in_c = 0, False

    def reset(self, *, seed=None, options=None):
        SlowReset.resets += 1
        if SlowReset.resets == 40:
            if self.in_c:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                threading.Timer(0.2, self.signal_another_thread).start()
                try:
                    ctypes.CDLL(None).sleep(3)
                finally:
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            else:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        return super().reset(seed=seed)

    @staticmethod
    def signal_another_thread():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)


@pytest.mark.parametrize("in_c", [False, True])
def test_a_signal_during_a_long_reset_saves_what_was_learned(in_c, monkeypatch, capsys):
    monkeypatch.setattr(interrupts, "_GRACE_SECONDS", 0.5)
    monkeypatch.setattr(SlowReset, "resets", 0)
    monkeypatch.setattr(SlowReset, "in_c", in_c)
    with pytest.raises(KeyboardInterrupt, match="saved at step"):
        train_small("dqn", env=SlowReset, steps=10_000, log_every=1, overlap=False, out="run")
    assert updates_in("run") >= latest("learner_steps") > 0
    assert ("does not answer the signal" in capsys.readouterr().err) == in_c


def test_resuming_without_a_checkpoint_says_that_it_starts_again_unless_it_had_finished(capsys, refused, trained):
    first, rows = trained("ppo"), rows_of("run")
    shutil.rmtree("run/checkpoints")
    with refused("has finished", "checkpoints are gone"):
        resume("run", steps=512)
    assert rows_of("run") == rows
    Path("run/summary.json").unlink()
    assert resume("run", quiet=True).params_sha256 == first.params_sha256
    assert re.search(r"no checkpoint, so it starts again from step 0, and its \d+ rows", capsys.readouterr().err)
    assert load_policy("run")([1.0]) in (5, 6)


@pytest.mark.slow
def test_a_suspended_job_goes_on_with_no_restart():
    settings = small("dqn", actors=1, steps=10**8, log_every=200, timeout=8, env_timeout=8, max_restarts=0)
    with Background("train", "dqn", *flags(settings), "--out", "run") as run:
        run.until(lambda: latest("learner_steps"))
        everyone = [run.process, *run.descendants()]
        for number, pause in ((signal.SIGSTOP, 10), (signal.SIGCONT, 0)):
            for process in everyone:
                process.send_signal(number)
            time.sleep(pause)
        steps = latest("steps")
        run.until(lambda: latest("steps") > steps + 4000)
        run.process.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert "warning" not in run.output


def test_a_signal_that_lands_in_a_destructor_still_interrupts(capsys):
    class Signals:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(interrupts.Interrupted), interrupts.Interrupts():
        Signals()
        time.sleep(30)
    assert capsys.readouterr().err == ""


def test_the_thread_that_watches_for_signals_lets_go_of_the_run_before_it_ends(monkeypatch):
    watch = interrupts.Interrupts._watch
    monkeypatch.setattr(interrupts.Interrupts, "_watch", lambda *given: (watch(*given), time.sleep(0.3)))
    before = set(threading.enumerate())
    with interrupts.Interrupts() as signals, signals.deferred():
        (watcher,) = set(threading.enumerate()) - before
    assert not watcher.is_alive()
