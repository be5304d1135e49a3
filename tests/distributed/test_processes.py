"""What a process is told about its GPUs, and how it forks and ends."""

import json
import os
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
    program = "from troupe.runtime import xla; xla.claim_process(); xla.prepare_jax(); import jax; jax.devices()"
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
