"""`--actors N --replay memory`, and `--policy-lag`."""

import dataclasses
import json
import re
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import threaded
from kit import Background, flags, latest, rows_of, small, some_of, summary_of, train_small

from troupe.actors import compiled_policy
from troupe.agents import build
from troupe.agents.building import plan
from troupe.agents.ppo import ppo_loss
from troupe.cli.main import main
from troupe.experiments import resume, train
from troupe.experiments.loops import host_rounds
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.learners import devices

THREADS = {"actors": 2, "replay": "memory"}
FILM = {"env": "threaded:stacked_film", "image_torso": "flatten", "eval_episodes": 0}


@pytest.fixture
def accelerator(monkeypatch):
    """The learner and the policy take the first CPU device for one, and programs are traced as for a GPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(compiled_policy, "cpu_for_acting", lambda is_small: None)
    monkeypatch.setattr(plan, "cpu_for_learning", lambda *_, **__: None)


def in_hosts_memory(monkeypatch):
    monkeypatch.setattr(host_rounds, "needs_a_hosts_table", lambda _: "this test")


def saved_shape(folder="run"):
    return newest_checkpoint(Path(folder, "checkpoints")).replay_shape()


def saved_items(agent, folder, **settings):
    """Every item of the newest checkpoint's replay, oldest first."""
    own = {key: value for key, value in small(agent, **settings).items() if not key.startswith(("eval", "log"))}
    table = build(agent, **own).table()
    table.restore(max(Path(folder).glob("checkpoints/*/replay")))
    return table.packer.unpack(table._read(np.arange(table._oldest, table._next)))


def actor_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("actor ")]


def test_impala_trains_with_two_actor_threads(capsys):
    settings = small("impala", **THREADS, steps=1600)
    assert main(["train", "impala", *flags(settings), "--out=run"]) == 0
    assert "Replay is on the learner's device. Actor threads: 2" in capsys.readouterr().err
    assert summary_of("run")["eval_return"] == 8
    assert not Path("run/.reverb").exists()


@pytest.mark.slow
def test_impala_learns_cartpole_with_two_actor_threads():
    assert train("impala", "CartPole-v1", **THREADS, steps=40_000, quiet=True).best_eval_return > 100


@pytest.mark.parametrize("agent", some_of(["td3", "dqn", "r2d2", "ppo", "pqn", "vmpo"], lambda agent: agent == "td3"))
def test_an_agent_for_each_kind_of_table_learns_with_threads(agent):
    lag = {"policy_lag": 1} if agent in ("ppo", "pqn") else {}
    assert train_small(agent, **THREADS, **lag, steps=6000 if agent == "vmpo" else 3000).eval_return > 7


@pytest.mark.parametrize(
    ("agent", "settings", "on_device"),
    [
        ("dqn", {"prioritized": True, "n_step": 3, "replay_size": 200}, True),
        pytest.param("dqn", {"prioritized": True, "n_step": 3, "replay_size": 200}, False, marks=pytest.mark.slow),
        pytest.param("impala", {"core": "gru", "core_size": 4, "sequence_period": 3}, True, marks=pytest.mark.slow),
        pytest.param("ppo", {"policy_lag": 1, "sequence_length": 12}, True, marks=pytest.mark.slow),
    ],
)
def test_a_seed_fixes_the_result_whatever_the_delays_pauses_and_resumes(agent, settings, on_device, monkeypatch):
    if not on_device:
        in_hosts_memory(monkeypatch)
    settings = settings | THREADS | {"steps": 640}
    plain = train_small(agent, **settings, out="plain")
    assert (saved_shape("plain") is not None) == on_device

    def interrupt(run, row):
        if row["steps"] == 280:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_small(agent, **settings, callbacks=[interrupt], log_every=40, env="threaded:Dawdling", out="run")
    assert 280 <= latest("steps") < 640 and not actor_threads()
    assert resume("run", callbacks=[], quiet=True).params_sha256 == plain.params_sha256


def test_a_pause_by_the_clock_changes_no_result(monkeypatch):
    settings = THREADS | {"env": "threaded:Dawdling", "sequence_length": 16, "steps": 512}
    plain = train_small("impala", **settings)
    draw = np.random.default_rng(0)
    monkeypatch.setattr(
        "troupe.experiments.loops.single_process.SingleProcess._should_pause", lambda _: draw.random() < 0.2
    )
    assert train_small("impala", **settings).params_sha256 == plain.params_sha256


@pytest.mark.parametrize(
    "settings",
    [{"policy_lag": 1}, pytest.param({"devices": 2, "core": "gru", "core_size": 4}, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_devices_queue_gives_the_batches_of_the_hosts(settings, monkeypatch):
    settings = THREADS | FILM | {"steps": 512, "sequence_length": 8} | settings
    on_device = train_small("ppo", **settings, out="run")
    in_hosts_memory(monkeypatch)
    on_host = train_small("ppo", **settings, out="host")
    assert saved_shape("run") and not saved_shape("host")
    assert on_host.params_sha256 == on_device.params_sha256 and on_host.learner_steps == 32


def test_the_devices_ring_holds_the_transitions_that_the_hosts_table_would(monkeypatch):
    settings = FILM | {"steps": 800, "n_step": 3, "replay_size": 1000, "min_replay_size": 700, "epsilon_end": 1.0}
    train_small("dqn", **settings, **THREADS, out="run")
    in_hosts_memory(monkeypatch)
    train_small("dqn", **settings, **THREADS, out="host")
    ours, theirs = (saved_items("dqn", folder, **settings) for folder in ("run", "host"))
    assert ours.size == 800 - 2 * 8 and 0 < (ours.discount == 0).sum() < 100
    jax.tree.map(np.testing.assert_allclose, ours, theirs)
    assert saved_shape().ring.stack_axes == (0,)


def test_colours_are_not_taken_for_a_stack_of_frames():
    train_small("dqn", **THREADS, **FILM | {"env": "threaded:in_colour"}, steps=64, replay_size=100, out="run")
    assert saved_shape().ring.stack_axes == (None,)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [("ppo", THREADS | {"policy_lag": 1}), ("dqn", {"prioritized": True, "replay_size": 500})],
)
def test_each_observation_crosses_to_the_device_once(agent, settings, accelerator, capfd):
    before = jax.config.jax_transfer_guard_host_to_device
    jax.config.update("jax_transfer_guard_host_to_device", "log_explicit")
    try:
        result = train_small(agent, **settings, **FILM | {"eval_episodes": 1}, steps=640, eval_max_steps=1, out="run")
    finally:
        jax.config.update("jax_transfer_guard_host_to_device", before)
    shapes = re.findall(r"host-to-device transfer: aval=ShapedArray\(uint8\[([\d,]+)\]", capfd.readouterr().err)
    sizes = [np.prod(json.loads(f"[{shape}]")) for shape in shapes if shape.endswith("4,40,40")]
    width = 8 if agent == "ppo" else 4
    # Every step's, each environment's newest, and evaluation's. Episodes' last ones are padded to a power of two.
    least = result.env_steps + width + 1 + result.episodes
    assert least <= sum(sizes) / (4 * 40 * 40) <= least + result.episodes
    assert result.episodes > 10


@pytest.mark.slow
def test_an_accelerators_forms_of_acting_and_storing_fill_replay_as_a_cpus_do(request):
    settings = THREADS | FILM | {"steps": 400, "replay_size": 200, "log_every": 40}
    on_a_cpu = train_small("dqn", **settings)
    request.getfixturevalue("accelerator")
    assert train_small("dqn", **settings, out="run").learner_steps == on_a_cpu.learner_steps
    ours, theirs = (saved_items("dqn", folder, **FILM, replay_size=200) for folder in ("run", on_a_cpu.folder))
    jax.tree.map(np.testing.assert_allclose, ours, theirs)


def test_replay_that_does_not_fit_the_device_stays_on_the_host(accelerator, monkeypatch):
    monkeypatch.setattr(devices.Devices, "free_bytes", lambda _: 20_000_000)
    for size, fits in ((1000, True), (50_000, False)):
        assert train_small("dqn", **FILM, replay_size=size, steps=96, out=f"run-{size}").learner_steps
        assert bool(saved_shape(f"run-{size}")) == fits


def test_a_run_goes_on_with_other_actors_and_keeps_its_replay(capsys):
    train_small("dqn", **THREADS, n_step=1, out="run")
    resume("run", actors=3, steps=500, quiet=True)
    assert "new episodes begin" in capsys.readouterr().err
    assert latest("replay/size") == latest("steps") >= 500
    assert resume("run", actors=0, steps=600, quiet=True).env_steps == latest("replay/size")


def test_environments_are_made_stepped_called_and_closed_on_their_own_thread(monkeypatch):
    monkeypatch.setattr(threaded, "closed", [])
    train_small("ppo", **THREADS, env="threaded:AtHome", callbacks=[threaded.pay_double], log_every=64, out="run")
    assert [row["episode_return"] for row in rows_of("run")] == [8, 16, 16, 16]
    assert sorted(each for each in threaded.closed if each[0] != "MainThread") == [
        (f"actor {n}",) * 2 for n in (0, 1) for _ in range(4)
    ]
    assert not actor_threads()


@pytest.mark.parametrize(
    ("fault", "words"),
    some_of(
        [
            ("crash", "exploded"),
            ("exit", "called sys.exit"),
            ("nan", "is NaN"),
            ("spin", "did not answer for 1 s"),
            ("block", "did not answer for 1 s"),
        ],
        lambda fault, _: fault == "crash",
    ),
)
def test_a_thread_that_fails_is_named_and_the_run_is_saved(fault, words, monkeypatch, capsys):
    monkeypatch.setattr(threaded, "closed", [])
    monkeypatch.setattr(threaded, "release", threading.Event())
    settings = THREADS | {"env": "threaded:FailsInActor1", "env_args": {"fault": fault}, "env_timeout": 1, "steps": 640}
    with pytest.raises(Exception, match=words) as caught:
        train_small("dqn", **settings, out="run")
    told = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "actor 1" in told and "actor 0" not in told and "last good state is saved at step" in told
    assert ("actor 1 is stuck" in capsys.readouterr().err) == (fault == "block") == bool(actor_threads())
    threaded.release.set()
    for thread in actor_threads():
        thread.join(30)
    assert not actor_threads() and threaded.closed.count(("actor 1", "actor 1")) == 4
    assert resume("run", quiet=True).env_steps == 640


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_ends_the_workers_of_every_thread():
    settings = small("ppo", **THREADS, env_workers=1, policy_lag=1, steps=10**8, log_every=64)
    with Background("train", "ppo", *flags(settings), "--out=run") as run:
        run.until(lambda: latest("learner_steps"))
        workers = run.descendants("host.worker_main")
        run.process.send_signal(signal.SIGINT)
        assert run.wait() == 130 and "saved at step" in run.output
    assert len(workers) == 2 and not any(each.is_running() for each in workers)


def test_a_lagged_batch_is_one_call_old_and_its_ratio_is_to_the_policy_that_acted():
    def loss(step, config, networks):
        own = ppo_loss(step, config, networks)
        return dataclasses.replace(own, metrics=own.metrics | {"version": step.batch.version.mean()})

    found = {}
    for lag in (0, 1):
        train_small("ppo", loss=loss, epochs=1, minibatches=1, policy_lag=lag, steps=96, log_every=16, out=f"lag-{lag}")
        rows = [row for row in rows_of(f"lag-{lag}") if "learner/kl" in row][:4]
        found[lag] = [(row["learner/version"], row["learner/kl"] > 1e-7) for row in rows]
    assert found[0] == [(0, False), (1, False), (2, False), (3, False)]
    assert found[1] == [(0, False), (0, True), (1, True), (2, True)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": "beacons:JaxBeacon"}, "is compiled"),
        ({"actors": 1}, "--replay memory"),
        ({"overlap": False}, "--no-overlap"),
    ],
)
def test_a_lag_that_could_overlap_nothing_is_refused(settings, words, refused):
    with refused("policy_lag", words):
        train_small("ppo", policy_lag=1, **settings)
