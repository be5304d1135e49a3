"""Environments in subprocesses, which share memory with the run."""

import time

import jax
import numpy as np
import psutil
import pytest
from batches import batch_of, play
from kit import is_running, wait_until

from troupe.environments.host.pools import BadOutputError


def processes_of(environment):
    return [psutil.Process(worker.process.pid) for worker in environment.pool.workers]


@pytest.mark.parametrize(("name", "arguments"), [("CartPole-v1", {}), ("toys:OwnSpaces", {"action": "all"})])
def test_workers_give_the_same_steps_without_pickling_and_end_with_the_batch(name, arguments, monkeypatch):
    with batch_of(name, 5, **arguments) as local, batch_of(name, 5, workers=2, **arguments) as spread:
        with monkeypatch.context() as patch:
            patch.delattr("multiprocessing.reduction.ForkingPickler.dumps")
            patch.delattr("multiprocessing.connection._ConnectionBase.recv")
            steps = play(spread, 30)
        jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), steps, play(local, 30))
        assert any(step.last().any() for step in steps)
        children = processes_of(spread)
    assert wait_until(lambda: not any(map(is_running, children)), 10)


def test_an_idle_worker_sleeps_and_has_not_loaded_jax():
    with batch_of("CartPole-v1", workers=1) as environment:
        play(environment, 3)
        (worker,) = processes_of(environment)
        wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING, 10)
        switches = worker.num_ctx_switches()
        time.sleep(0.2)
        assert (worker.status(), worker.num_ctx_switches()) == (psutil.STATUS_SLEEPING, switches)
        assert not any("jaxlib" in each.path for each in worker.memory_maps())


def test_a_fault_in_a_worker_is_reported_with_its_place_in_the_whole_batch():
    with batch_of("toys:Faulty", 3, workers=2, fault="shape", at=1) as environment, pytest.raises(BadOutputError) as e:
        environment.pool.step([2], np.array([5]))
    assert e.value.args[0] == 2


@pytest.mark.parametrize(
    ("fault", "words"), [("crash", "the simulator exploded"), ("nan", "(environment 0, step 3): observation is NaN")]
)
def test_a_crash_or_a_nan_in_a_worker_is_named(fault, words, refused):
    with batch_of("toys:Faulty", workers=1, fault=fault) as environment, refused(words):
        play(environment, 5)


def test_a_worker_that_dies_is_named(refused):
    with batch_of("CartPole-v1", workers=2) as environment, refused("CartPole-v1 died, with environment 1", "SIGKILL"):
        processes_of(environment)[1].kill()
        play(environment, 2)


def test_instances_whose_arrays_differ_are_refused(refused):
    with refused("different shapes or types"), batch_of("toys:WidthBySeed", workers=2):
        pass
