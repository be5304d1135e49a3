"""A run writes only into its own folder, deletes only its own files, and says how it ended."""

import os
import signal

import pytest
from kit import train_small

from troupe.experiments import resume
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
