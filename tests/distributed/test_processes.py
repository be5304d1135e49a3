"""What a process is told about its GPUs, and how it forks and ends."""

import json
import os
import subprocess
import sys

import pytest


def python(program):
    own = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    done = subprocess.run([sys.executable, "-c", program], env=own, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


AS_JAX_STARTS = """
import json, os, jax
from jaxlib import xla_client
from troupe.agents import build
from troupe.cli.main import main
from troupe.experiments import train
from troupe.runtime.xla.process import claim_process, prepare_jax

def show(**_):
    print(json.dumps(xla_client.generate_pjrt_gpu_plugin_options()), flush=True)
    os._exit(0)

def with_own(name, value):
    os.environ[name] = value
    claim_process(), prepare_jax(), jax.devices()

xla_client.make_cpu_client = show
for way_in in (
    lambda: main("train dqn --env CartPole-v1".split()),
    lambda: train("dqn", "CartPole-v1"),
    lambda: build("dqn", "CartPole-v1").table(),
    lambda: with_own("XLA_PYTHON_CLIENT_PREALLOCATE", "true"),
    lambda: with_own("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5"),
):
    if not os.fork():  # JAX has not started, so each child starts it anew
        way_in()
        os._exit(1)
    os.wait()
"""


def test_a_run_takes_only_the_gpu_memory_that_it_needs_unless_the_user_has_set_that():
    options = map(json.loads, python(AS_JAX_STARTS).splitlines())
    assert [each.get("preallocate", True) for each in options] == [False, False, False, True, True]


FORKED = """
import os, signal
from troupe.agents import build
from troupe.runtime import TroupeError

parts = build("dqn", "CartPole-v1")
with parts.table("reverb") as table:
    for use in (lambda: parts.table(table.address), table.size):
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                use()
            except TroupeError as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    print(table.size())
"""


def test_a_forked_child_is_refused_a_table_and_its_parent_goes_on():
    joined, inherited, size = python(FORKED).splitlines()
    assert "get_context('spawn')" in joined and "get_context('spawn')" in inherited
    assert size == "0"


LEFT_OPEN = """
import atexit, threading

@atexit.register  # the first runs last
def show_threads():
    for thread in threading.enumerate()[1:]:
        thread.join(10)
    print([thread.name for thread in threading.enumerate()])

from troupe.agents import build
from troupe.experiments import train

train("dqn", "CartPole-v1", hidden_sizes=[4], steps=200, min_replay_size=50, eval_episodes=1, quiet=True)
parts = build("dqn", "CartPole-v1", hidden_sizes=[4])
table = parts.table("reverb")
parts.learner(table)
parts.variables(table.address).update()
table.prefetch(8)
"""


@pytest.mark.slow
def test_no_thread_is_left_in_grpc_when_python_ends():
    """Python ends such a thread in the middle of C++ code, which can abort the process."""
    assert python(LEFT_OPEN) == "['MainThread']\n"
