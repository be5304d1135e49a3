"""Several learner processes."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from kit import Background, flags, is_running, latest, rows_of, small, some_of, wait_until
from numbered_items import numbered, plan_of
from one_update import update

from troupe.cli.main import main
from troupe.experiments import resume, train
from troupe.learners.feed import Feed
from troupe.learners.peers import ALONE
from troupe.replay import Queue, Sample, SideTable, Uniform


def start_pair(*settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [
        [sys.executable, "-m", "one_update", address, str(i), json.dumps(own)] for i, own in enumerate(settings)
    ]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    return [process.communicate(timeout=300)[1] for process in processes]


@pytest.mark.parametrize("agent", some_of(["dqn", "impala", "ppo"], lambda agent: agent == "dqn"))
def test_two_processes_make_the_update_that_one_makes_on_the_same_data(agent):
    """A shuffle is within each device's share, so PPO is compared with one process that has two."""
    settings = {"agent": agent, "optimizer": "sgd"} | ({"prioritized": True} if agent == "dqn" else {})
    said = start_pair(settings, settings)
    alone = update(settings | {"devices": 2 if agent == "ppo" else 1}, lambda *_: ALONE)
    assert Path("1.npz").exists(), said
    pair = [np.load(f"{index}.npz") for index in range(2)]
    assert abs(alone["after"] - alone["before"]).max() > 1e-4
    np.testing.assert_array_equal(pair[0]["after"], pair[1]["after"])
    np.testing.assert_allclose(pair[0]["after"], alone["after"], atol=1e-6)
    np.testing.assert_allclose(pair[0]["loss"], alone["loss"], rtol=1e-4)
    assert [Path(f"{index}.gpus").read_text() for index in range(2)] == ["0", "1"]  # each would take its own


@pytest.mark.slow
def test_learners_with_different_settings_are_both_told_which():
    for said in start_pair({"agent": "dqn"}, {"agent": "dqn", "n_step": 2}):
        assert "learner 1 has n_step 2, but learner 0 has 3" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train dqn --actors 1 --learners 3 --batch-size 64", "a batch of 64 does not divide among 3 learners"),
        ("train ppo --actors 3 --learners 2 --num-envs 3", "a batch of 9 does not divide among 2 learners"),
        ("train dqn --learners 2", "add --actors"),
        ("train dqn --replay a:1 b:1 --replay-shards 3", "--replay names 2"),
        ("train dqn --replay a:1,a:1", "a:1 twice"),
        ("train dqn --replay memory --replay-shards 2", "no shards"),
        ("train dqn --actors 1 --key missing", "`troupe key FILE` makes one"),
        ("learner dqn --replay a:1 --learners 2", "--coordinator"),
        ("learner dqn --replay a:1 --learners 2 --index 2", "below --learners"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(words, said, capsys):
    assert main([*words.split(), "--env", "CartPole-v1", "--out", "run"]) == 1
    assert said in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_loss_that_other_processes_cannot_import_is_refused(refused):
    with refused("other processes cannot import", "<lambda>"):
        train("dqn", "CartPole-v1", actors=1, learners=2, loss=lambda *_: 0)


def learners_of(run):
    return sorted(run.descendants("learner_process"), key=lambda each: each.create_time())


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "harm"), [(1, "kill"), (0, "kill"), (1, "suspend"), (0, "suspend")])
def test_a_lost_learner_starts_again_and_the_run_resumes_with_one(victim, harm):
    settings = {"actors": 1, "learners": 2, "steps": 10**8, "log_every": 64, "checkpoint_seconds": 1, "timeout": 10}
    with Background("train", "ppo", *flags(small("ppo", epochs=1, minibatches=1, **settings)), "--out", "run") as run:
        run.until(lambda: latest("episode_return") > 7 and list(Path("run/checkpoints").glob("[0-9]*")))
        logged, updates, children = rows_of("run"), latest("learner_steps"), run.descendants()
        getattr(learners_of(run)[victim], harm)()
        run.until(lambda: "Resuming at step" in run.output and latest("learner_steps") > updates + 40)
        children += run.descendants()
        run.process.terminate()
        assert run.wait(30) == 128 + signal.SIGTERM
    wait_until(lambda: not any(map(is_running, children)), 10)
    assert f"warning: learner {victim} " in run.output and "troupe resume run" in run.output
    assert {row.get("replay/policy_lag", 0) for row in rows_of("run")} == {0}
    if victim:  # the leader saved first
        assert rows_of("run")[: len(logged)] == logged
    assert resume("run", steps=latest("steps") + 200, actors=0, learners=1, quiet=True).eval_return == 8


@pytest.mark.parametrize(("waiting", "max_lag", "kept"), [(2, None, 0), (8, 5, 0), (2, 5, 2), (4, None, 4)])
def test_items_that_waited_for_a_call_of_another_size_are_dropped_on_resume(waiting, max_lag, kept):
    feed = Feed(plan_of(Queue()).in_memory([0]), 1, 4, {}, max_lag)
    feed.restore(jax.tree.leaves(Sample(numbered(0, waiting), np.zeros(waiting), np.ones(waiting))))
    assert feed.inserts_missing(1) == 4 - kept
    assert feed.dropped == waiting - kept


def test_a_side_table_may_not_take_all_of_a_learners_rows(refused):
    sides = {"shown": SideTable(Uniform(10, 1, 1.0), share=0.8)}
    with refused("shown", "a learner's 2 rows"):
        Feed(plan_of(Queue()).in_memory([0]), 1, 2, sides, None)
