"""A library call leaves its caller's process as it was, and works under the caller's own settings."""

import gc
import os
import subprocess
import sys

import jax
import pytest
from kit import cue_dataset, flags, small, summary_of, train_small, troupe

PROGRAM = """
import gc, os, signal, sys, threading
import jax
from troupe.agents import build
from troupe.experiments import evaluate, load_policy, train
from troupe.runtime import TroupeError

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    others = handlers, signal.set_wakeup_fd(-1), os.getcwd(), gc.get_threshold()
    return dict(jax.config.values), dict(os.environ), dict(enumerate(others))

import troupe.experiments.training.opening  # libraries register settings of their own as they load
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


@pytest.mark.slow
def test_a_call_computes_on_one_thread_as_the_command_does_and_its_caller_keeps_all(monkeypatch):
    settings = small("dqn", batch_size=512, hidden_sizes=[64, 64], steps=512, samples_per_insert=64)
    program = f"""
import gc
import os
from jaxlib import xla_client
real = xla_client.make_cpu_client
def make(**options):
    print(os.environ.get("PJRT_NPROC"), options["asynchronous"])
    return real(**options)
xla_client.make_cpu_client = make
from troupe.experiments import train
train("dqn", quiet=True, out="call", **{settings})
"""
    monkeypatch.delenv("PJRT_NPROC")
    made = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=500).splitlines()
    assert made == ["None True", "1 False", "1 False"]  # the caller's device, the learner's, and the policies'
    troupe("train", "dqn", "--out=command", *flags(settings)).check_returncode()
    assert summary_of("call")["params_sha256"] == summary_of("command")["params_sha256"]


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {}),
        pytest.param("dqn", {"env": "pure_toys:Cue"}, marks=pytest.mark.slow),
        pytest.param("dqn", {"actors": 2, "replay": "memory"}, marks=pytest.mark.slow),
        pytest.param("ppo", {"devices": 2}, marks=pytest.mark.slow),
        pytest.param("bc", {"dataset": "cue.npz"}, marks=pytest.mark.slow),
    ],
)
def test_a_finished_run_leaves_no_compiled_program_behind(agent, settings):
    """Each holds hundreds of memory maps, and Linux allows a process 65,530."""
    cue_dataset()
    counts = []
    for _ in range(2):  # the first fills JAX's caches of single operations
        train_small(agent, steps=64, **settings)
        gc.collect()
        counts.append(len(jax.local_devices()[0].client.live_executables()))
    assert counts[1] <= counts[0]
