"""A run imports only what it needs, and what it leaves out still works when it is asked for."""

import subprocess
import sys

PROGRAM = """
import sys
from troupe.experiments import train
train("ppo", "CartPole-v1", steps=64, num_envs=2, sequence_length=32, eval_episodes=1, quiet=True)
slow = {"distrax", "tensorflow_probability", "flax", "grpc", "cryptography", "scipy.linalg", "google.cloud.storage"}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()

import haiku, jax.numpy as jnp, rlax
assert rlax.softmax().probs(jnp.zeros(2)).tolist() == [0.5, 0.5]
import distrax
assert distrax.__file__ and callable(haiku.experimental.flax.lift)
"""


def test_a_plain_run_leaves_out_slow_libraries_which_still_work_afterwards():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
