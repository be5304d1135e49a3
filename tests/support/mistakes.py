"""Users' code with one mistake in each piece. A comment with the piece's name marks the line to be shown."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pure_toys
import toys


class Crashing(toys.Cue):
    def step(self, action):
        return {}["price"]  # Crashing


def unmakeable():
    return open("no such file")  # unmakeable


class Misshapen(pure_toys.Cue):
    def step(self, key, state, action):
        return jnp.ones(2) + jnp.ones(3)  # Misshapen


def one_argument(key):  # one_argument
    return {}


def python_if(key, params):
    if jax.random.uniform(key) > 0.5:  # python_if
        return {}
    return {"gravity": 1.0}


def bad_loss(step, config, networks):
    return jnp.mean(step.batch.reward @ jnp.ones(7))  # bad_loss


def bad_torso(observation):
    return hk.Linear(4)(observation).reshape(7, 11)  # bad_torso


def torso_of_two(observation, width):  # torso_of_two
    return observation


class Narrow(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, observation, key):
        self.layer = eqx.nn.Linear(5, 8, key=key)

    def __call__(self, observation):
        return self.layer(observation)  # Narrow


class Inherited(eqx.nn.MLP):  # Inherited
    def __init__(self, observation, key):
        super().__init__(5, 8, 8, 1, key=key)


def bad_optimizer(rate):
    return optax.adam(rate, beta=0.9)  # bad_optimizer
