"""What many tests need: small configs, the parts of a run, and the command line as a process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from troupe.agents.building.plan import Plan
from troupe.configs.catalog import BUILT_IN
from troupe.configs.layers import Layer, settle
from troupe.environments.opening import probe_spec
from troupe.environments.suites.sources import EnvironmentSource
from troupe.experiments import train
from troupe.networks.precision import call_with_bfloat16_products

ROOT = Path(__file__).parents[2]
TROUPE = [sys.executable, "-P", "-m", "troupe.cli.main"]
CONTINUOUS = ("ddpg", "td3", "sac", "d4pg", "crossq", "simba", "xqc", "mpo")
OFFLINE = ("bc", "crr", "iql", "cql", "td3bc")
# AlphaZero needs a game and DAgger a teacher, so those have tests of their own.
MODEL_FREE = tuple(name for name in BUILT_IN if name not in ("alphazero", "dagger"))
ONLINE = tuple(name for name in MODEL_FREE if name not in OFFLINE)
RAW = {"normalize_observations": False, "normalize_rewards": False}  # for a test that reads what a network is given

_REPLAY = {"num_envs": 4, "batch_size": 16, "min_replay_size": 32, "samples_per_insert": 8, "updates_per_call": 8}
_CONTROL = _REPLAY | {"random_steps": 200, "learning_rate": 2e-3, "critic_learning_rate": 2e-2}
_QUEUE = {"num_envs": 4, "sequence_length": 4}
# Many tests count on a rate that stays as it is, and on transitions of one step.
_CONSTANT = {"learning_rate_schedule": "constant"}
_PLAIN = _CONSTANT | {"normalization": "none", "n_step": 1, "target_rate": 0.005}
_SMALL = {
    "dqn": _REPLAY | _CONSTANT | {"target_period": 8, "dueling": False},
    "r2d2": _REPLAY
    | {
        "sequence_length": 3,
        "burn_in": 1,
        "n_step": 2,
        "sequence_period": 2,
        "core": "gru",
        "core_size": 8,
        "target_period": 8,
    },
    "pqn": _QUEUE | {"epochs": 2, "minibatches": 2},
    "ddpg": _CONTROL | {"exploration_noise": 0.4},
    "td3": _CONTROL | _PLAIN | {"exploration_noise": 0.4},
    "sac": _CONTROL | _PLAIN | {"initial_temperature": 0.1},
    "d4pg": _CONTROL | {"n_step": 1, "target_period": 8, "min_value": -4, "max_value": 4, "atoms": 21},
    "crossq": _CONTROL | {"initial_temperature": 0.1, "policy_delay": 2},
    "simba": _CONTROL | {"hidden_sizes": [8], "policy_sizes": [8], "atoms": 21, "temperature_learning_rate": 1e-3},
    "xqc": _CONTROL | {"policy_sizes": [16], "atoms": 21, "n_step": 1, "policy_delay": 2},
    "mpo": _CONTROL | {"n_step": 1, "target_period": 8, "action_samples": 6, "kl_scale_bound": 1e-3},
    "ppo": _QUEUE | _CONSTANT | {"epochs": 2, "minibatches": 2},
    "impala": _QUEUE | {"batch_size": 4},
    "vmpo": _QUEUE | {"batch_size": 4},
    "alphazero": _REPLAY
    | {"env": "games:Nim", "simulations": 4, "sequence_length": 2, "batch_size": 8, "min_replay_size": 8},
    "bc": {"batch_size": 16, "updates_per_call": 10},
    "crr": {"batch_size": 16, "updates_per_call": 10, "target_period": 8},
    "iql": {"batch_size": 16, "updates_per_call": 10, "target_rate": 0.1},
    "cql": {"batch_size": 16, "updates_per_call": 10, "target_rate": 0.1},
    "td3bc": {"batch_size": 16, "updates_per_call": 10, "target_rate": 0.1},
    "dagger": _REPLAY | _CONSTANT | {"teacher": "teachers:follow_the_cue"},
}


def some_of(cases, always):
    """Marks as slow the cases that `always` turns down. Use it where all the cases share the code under test."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=() if always(*row) else pytest.mark.slow) for row in rows]


def small(agent, **changes):
    """Settings with which `agent` trains in a moment."""
    base = {
        "hidden_sizes": [16],
        "learning_rate": 5e-3,
        "steps": 256,
        "eval_every": 0,
        "eval_episodes": 4,
        "loggers": [],
    }
    base |= {} if agent in ("bc", "dagger") else {"discount": 0.5}
    base |= {"env_args": {"continuous": True}} if agent in (*CONTINUOUS, "td3bc") and "env" not in changes else {}
    return base | {"env": "toys:Cue"} | _SMALL[agent] | changes


def train_small(agent, **changes):
    return train(agent, quiet=True, **small(agent, **changes))


def flags(settings):
    def text(value):
        return json.dumps(value) if isinstance(value, dict | list) else str(value)

    return [f"--{key.replace('_', '-')}={text(value)}" for key, value in settings.items()]


def plan_of(agent, **changes):
    run, config = settle(agent, [Layer(small(agent, **changes))])
    return Plan.of(
        run, config, probe_spec(run) if run.planning else EnvironmentSource(run.env, run.env_args).make(0).spec
    )


def cue_dataset(path="cue.npz", continuous=False, expert_share=1.0, episodes=40):
    """Episodes of `toys.Cue`, written as a user would."""
    random = np.random.default_rng(0)
    cues = random.choice([-1.0, 1.0], (episodes, 9, 1)).astype(np.float32)
    cue = cues[:, :-1].reshape(-1, 1)
    chosen = np.where(random.random(cue.shape) < expert_share, cue, -cue)
    actions = 4 + chosen if continuous else 5 + (chosen[:, 0] > 0)
    last = np.arange(len(cue)) % 8 == 7
    arrays = {"observations": cue, "next_observations": cues[:, 1:].reshape(-1, 1), "actions": actions}
    arrays |= {"rewards": (chosen == cue)[:, 0] * 1.0, "terminations": np.zeros_like(last), "truncations": last}
    np.savez(path, **arrays)
    return arrays


def rows_of(folder):
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def latest(key):
    return next((row[key] for row in reversed(rows_of("run")) if key in row), 0)


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def assert_trees_close(one, two, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-5), one, two)


def as_on_an_accelerator(function):
    """Compiles a function with its marked products rounded, as they are on an accelerator with bfloat16."""
    return jax.jit(lambda *inputs: call_with_bfloat16_products(lambda: function(*inputs), on_cpu=False))


def troupe(*words, **environment):
    return subprocess.run([*TROUPE, *words], capture_output=True, text=True, timeout=400, env=os.environ | environment)


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return result


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Background:
    """`troupe WORDS` as a process, with its output in a file."""

    def __init__(self, *words, prefix=(), **environment):
        self.log = Path(f"{words[0]}-{time.monotonic_ns()}.log").absolute()
        with self.log.open("w") as log:
            command = [*prefix, *TROUPE, *map(str, words)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        """Wait for something that must happen while the process lives."""

        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(check)

    def wait(self, timeout=400):
        return self.process.wait(timeout)

    def descendants(self, word=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            try:
                found += [child] if word in " ".join(child.cmdline()) else []
            except psutil.Error:
                continue
        return found
