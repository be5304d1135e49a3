"""Runs whose scores in a sweep are known beforehand."""

import functools
import os
import signal
from pathlib import Path

import jax.numpy as jnp
import pytest
import toys
from kit import small

from troupe.experiments.loops.compiled.program_cache import ProgramCache
from troupe.learners import Loss
from troupe.runtime import TroupeError


class LargerCache(ProgramCache):
    def get(self, kind, key, make, keep=1):
        return super().get(kind, key, make, keep + 8)


cache_for = functools.cache(LargerCache)


@pytest.fixture(autouse=True)
def shared_programs(monkeypatch):
    """In a module that imports this, a sweep uses the programs that earlier ones have compiled, as its own runs do."""
    monkeypatch.setattr("troupe.experiments.sweeps.jobs.ProgramCache", lambda searched: cache_for(tuple(searched)))


class Paid(toys.Cue):
    """Each of its 8 steps pays `wage`, whatever the agent does."""

    def __init__(self, wage=1.0):
        super().__init__()
        self.wage = wage

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.wage), *rest


def graded(step, config, networks, *, original, grade=0.5):
    """It logs `grade`, and `late`, which is that in the run's last quarter and -grade before. Below 0 it diverges."""
    late = jnp.where(step.progress < 0.7, -grade, grade)
    return original(step, config, networks) * jnp.where(grade < 0, jnp.nan, 1) + Loss(
        0.0, {"grade": grade, "late": late}
    )


def dies_once(run, row):
    """At each of the places that a file `die-NAME-STEPS` names."""
    if (order := Path(f"die-{run.folder.name}-{row['steps']}")).exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def upsets(run, row):
    """Count down the rows in the file `ctrl-c-in` or `fail-in`, and then do as its name says, once."""
    for order in Path().glob("*-in"):
        if rows := int(order.read_text()) - 1:
            order.write_text(str(rows))
            continue
        order.unlink()
        if order.name == "fail-in":
            raise TroupeError("the licence server is down.")
        signal.raise_signal(signal.SIGINT)
    if Path("outage").exists():
        raise TroupeError("the licence server is down.")


def unsearched(settings):
    """The arguments of a sweep, without the values of the fields that it searches over."""
    return {name: value for name, value in settings.items() if name not in settings["search"]}


def graded_runs(**changes):
    """Compiled, so that a sweep over grades compiles once."""
    own = {"env": "pure_toys:Cue", "loss": "studies:graded", "steps": 128, "log_every": 32, "eval_every": 32}
    return small("ppo", **own | {"max_skipped_updates": 2} | changes)
