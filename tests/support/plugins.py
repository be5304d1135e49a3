"""Code such as users plug in."""

import json
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from troupe.learners import Loss


def scaled(step, config, networks, *, original, scale=2.0):
    return scale * original(step, config, networks) + Loss(0.0, {"scale": scale})


def torso(observation, is_training):
    inputs = observation.reshape(len(observation), -1).astype(float)
    features = hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(inputs), is_training)
    return jax.nn.relu(hk.dropout(hk.next_rng_key(), 0.1, features) if is_training else features)


def optimizer(learning_rate):
    return optax.adamw(learning_rate, mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params))


def nan_from_update_20(step, config, networks, *, original):
    return original(step, config, networks) * jnp.where(step.learner_steps < 20, 1.0, jnp.nan)


class FileLogger:
    def __init__(self, folder):
        self.rows, self.path = [], folder / "mine.json"

    def write(self, row):
        self.rows.append(row)

    def close(self):
        self.path.write_text(json.dumps(self.rows))


class LastRow:
    """Keeps the latest row in the current folder, which may be on another disk than the run."""

    def __init__(self, folder):
        pass

    def write(self, row):
        Path("row.partial").write_text(json.dumps(row))
        Path("row.partial").replace("last-row.json")


class Leaky(hk.RNNCore):
    """A core whose state has two axes, and does not start at 0."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def initial_state(self, batch_size):
        return jnp.ones((batch_size, 2, self.size))

    def __call__(self, inputs, state):
        state = 0.9 * state + jnp.tanh(hk.Linear(2 * self.size)(inputs)).reshape(state.shape)
        return state.sum(axis=1), state
