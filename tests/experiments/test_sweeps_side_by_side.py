"""Sweeps in several processes."""

import signal
from pathlib import Path

import pure_toys
import pytest
from kit import Background, flags, is_running, rows_of, small, summary_of, train_small, wait_until

from troupe.experiments import sweep


def hashes(folder):
    return {
        str(path.parent.relative_to(folder)): summary_of(path.parent)["params_sha256"] for path in summaries(folder)
    }


def summaries(folder):
    return sorted(Path(folder).glob("*/*/summary.json"))


@pytest.mark.slow
def test_processes_give_each_seed_its_own_result_and_go_on_past_a_refused_trial():
    settings = small("ppo") | {"seeds": 2, "search": {"minibatches": [2, 7]}, "quiet": True}
    del settings["minibatches"]
    apart, in_turn = (sweep("ppo", out=f"jobs-{jobs}", jobs=jobs, **settings) for jobs in (2, 1))
    assert apart.trials == in_turn.trials
    assert sorted("failure" in trial for trial in apart.trials) == [False, True]
    assert hashes("jobs-2") == hashes("jobs-1") and len(set(hashes("jobs-1").values())) == 2


@pytest.mark.slow
def test_a_signal_saves_every_run_and_a_killed_sweep_leaves_no_process():
    words = ["sweep", "ppo", *flags(small("ppo", steps=10**8, log_every=64)), "--out=s", "--seeds=2", "--jobs=2"]
    folders = [Path(f"s/trial-000/seed-{seed}") for seed in (0, 1)]
    with Background(*words) as first:
        first.until(lambda: all(map(rows_of, folders)))
        first.process.send_signal(signal.SIGINT)
        assert first.wait() == 130 and "same command" in first.output
    assert all(any(folder.glob("checkpoints/[0-9]*")) for folder in folders)
    with Background(*words) as second:
        second.until(lambda: len(second.descendants("sweeps.job_process")) == 2)
        children = second.descendants()
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.slow
def test_runs_that_no_process_can_import_take_turns_and_end_as_they_would_alone(capsys):
    sweep("ppo", out="s", seeds=3, jobs=2, quiet=True, **small("ppo", env=lambda: pure_toys.Cue()))
    assert "the runs take turns" in capsys.readouterr().err
    assert len(set(hashes("s").values())) == 3
    assert hashes("s")["trial-000/seed-2"] == train_small("ppo", env="pure_toys:Cue", seed=2).params_sha256
