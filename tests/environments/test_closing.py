import os
import signal

import gymnasium
import psutil
import pytest
from batches import batch_of, play
from kit import Background, flags, latest, small, train_small

from troupe.experiments import evaluate


def held():
    return len(os.listdir("seats"))


@pytest.mark.parametrize("workers", [0, 2])
def test_every_instance_is_closed(workers):
    with batch_of("worlds:Licensed", 4, workers=workers, closing=0.1) as environment:
        play(environment, 2)
        assert held() == 4
    assert held() == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_earlier_instances_are_closed_when_one_cannot_be_made(workers):
    with pytest.raises(Exception, match="no seat is free"):
        batch_of("worlds:Licensed", 4, workers=workers, seats=3)
    assert held() == 0


def test_an_instance_that_is_refused_is_closed(refused):
    with refused("Text"):
        batch_of("worlds:Licensed", fault="space")
    assert held() == 0


def test_a_close_that_fails_does_not_keep_the_others_from_closing():
    with pytest.raises(RuntimeError, match="licence server"), batch_of("worlds:Licensed", 3, fault="raise"):
        pass
    assert held() == 0


def test_ctrl_c_in_an_evaluations_close_waits_for_it():
    run = train_small("ppo", env="worlds:Licensed", steps=16)
    evaluate(run, episodes=3, env_args={"fault": "interrupt"})
    assert held() == 0


def test_a_worker_that_hangs_in_a_step_still_closes(refused):
    with refused("env_timeout"), batch_of("worlds:Licensed", workers=1, timeout=2, fault="hang") as environment:
        play(environment, 1)
    assert held() == 0


@pytest.mark.slow
def test_sigterm_to_every_process_saves_and_closes():
    settings = small("ppo", env="worlds:Licensed", env_args={"closing": 0.2}, env_workers=2, steps=10**7, log_every=64)
    with Background("train", "ppo", "--out=run", *flags(settings)) as run:
        run.until(lambda: latest("learner_steps"))
        for process in [*run.descendants("worker_main"), psutil.Process(run.process.pid)]:
            process.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert "saved at step" in run.output
    assert held() == 0


@pytest.mark.parametrize("agent", ["ppo", "td3"])
def test_a_factory_that_returns_one_instance_is_refused_before_training(agent, refused):
    shared = gymnasium.make("Pendulum-v1")
    with refused("same PendulumEnv each time", "inside the function"):
        train_small(agent, env=lambda: gymnasium.Wrapper(shared), num_envs=1, out="run")
    assert not os.path.exists("run")
