"""What a process is told about its GPUs, and how it forks and ends."""

import json
import os
import socket
import subprocess
import sys

import pytest

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def python(program, **variables):
    own = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=own | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


AS_JAX_STARTS = """
import json, os
from jaxlib import xla_client
def show(**_):
    print(json.dumps(xla_client.generate_pjrt_gpu_plugin_options()), flush=True)
    os._exit(0)
xla_client.make_cpu_client = show
"""
COMMAND = "from troupe.cli.main import main; main('train dqn --env CartPole-v1'.split())"
TRAIN = "from troupe.experiments import train; train('dqn', 'CartPole-v1')"
BUILD = "from troupe.agents import build; build('dqn', 'CartPole-v1').table()"


@pytest.mark.parametrize("way_in", [COMMAND, TRAIN, BUILD], ids=["command", "train", "build"])
def test_a_run_takes_only_the_gpu_memory_that_it_needs(way_in):
    assert json.loads(python(AS_JAX_STARTS + way_in)).get("preallocate") is False


@pytest.mark.parametrize("own", [{PREALLOCATE: "true"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}])
def test_a_users_own_setting_of_gpu_memory_wins(own):
    program = "from troupe.runtime.xla.process import *; claim_process(); prepare_jax(); import jax; jax.devices()"
    assert json.loads(python(AS_JAX_STARTS + program, **own)).get("preallocate", True) is True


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


LEARNER = """
import os, sys, jax
from troupe.cluster.learner_rank import LearnerRank
from troupe.cluster.learner_group import joining
from troupe.configs.layers import Layer, settle

run, config = settle("dqn", [Layer({"env": "CartPole-v1", "actors": 1, "learners": 2, "timeout": 120})])
with joining(run, config, LearnerRank(int(sys.argv[2]), sys.argv[1]), None) as group:
    print(jax.config.values["jax_cuda_visible_devices"], flush=True)
    group.gather(None)
    os._exit(0)
"""


def test_learners_that_are_started_by_hand_on_one_host_each_take_their_own_gpu():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", LEARNER, address, str(index)] for index in range(2)]
    learners = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        assert [each.communicate(timeout=300)[0] for each in learners] == ["0\n", "1\n"]
    finally:
        for each in learners:
            each.kill()
