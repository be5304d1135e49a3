"""A library call leaves its caller's process as it was, and works under the caller's own settings."""

import os
import subprocess
import sys

from kit import small

PROGRAM = """
import os, signal, sys, threading
import jax
from troupe.agents import build
from troupe.experiments import evaluate, load_policy, train
from troupe.runtime import TroupeError

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return dict(jax.config.values), dict(os.environ), handlers, signal.set_wakeup_fd(-1), os.getcwd()

import troupe.experiments.assembly  # libraries register settings of their own as they load
jax.config.update("jax_default_prng_impl", "rbg")
before = settings()
result = train("dqn", quiet=True, **{settings})
load_policy(result)([1.0]), evaluate(result), build("dqn", "CartPole-v1")
changed = [(one, two) for one, two in zip(before, settings()) if one != two]
assert not changed, [set(map(str, a.items())) ^ set(map(str, b.items())) for a, b in changed]
assert result.eval_return == 8

if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(60)
try:
    train("dqn", "CartPole-v1")
except TroupeError as error:
    print(error, os.listdir("runs"), flush=True)
os._exit(0)
"""


def test_settings_are_left_alone_the_callers_own_work_and_a_forked_child_is_refused():
    program = PROGRAM.format(settings=small("dqn", steps=1600, actors=1))
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment, timeout=500
    )
    assert result.returncode == 0, result.stderr
    assert "get_context('spawn')" in result.stdout
