"""Torsos in each library: one that all have alike, and one with batch norm and dropout."""

import equinox as eqx
import haiku as hk
import jax
from flax import linen, nnx


def in_haiku(observation):
    return hk.Linear(5, name="second")(jax.nn.tanh(hk.Linear(6, name="first")(observation)))


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, observation):
        return linen.Dense(5, name="second")(jax.nn.tanh(linen.Dense(6, name="first")(observation)))


class InNNX(nnx.Module):
    def __init__(self, observation, rngs):
        self.first, self.second = nnx.Linear(observation.shape[-1], 6, rngs=rngs), nnx.Linear(6, 5, rngs=rngs)

    def __call__(self, observation):
        return self.second(jax.nn.tanh(self.first(observation)))


class InEquinox(eqx.Module):
    first: eqx.nn.Linear
    second: eqx.nn.Linear

    def __init__(self, observation, key):
        keys = jax.random.split(key)
        self.first, self.second = eqx.nn.Linear(len(observation), 6, key=keys[0]), eqx.nn.Linear(6, 5, key=keys[1])

    def __call__(self, observation):
        return self.second(jax.nn.tanh(self.first(observation)))


class StatefulLinen(linen.Module):
    width: int = 16

    @linen.compact
    def __call__(self, observation, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(linen.Dense(self.width)(observation))
        return linen.Dropout(0.1, deterministic=not train)(jax.nn.relu(x))


class StatefulNNX(nnx.Module):
    def __init__(self, observation, *, rngs):
        self.layer, self.norm = (
            nnx.Linear(observation.shape[-1], 16, rngs=rngs),
            nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
        )
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, observation):
        return self.drop(jax.nn.relu(self.norm(self.layer(observation))))


class StatefulEquinox(eqx.Module):
    layer: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __init__(self, observation, *, key):
        self.layer, self.drop = eqx.nn.Linear(len(observation), 16, key=key), eqx.nn.Dropout(0.1)
        self.norm = eqx.nn.BatchNorm(16, axis_name="batch", momentum=0.9, mode="batch")

    def __call__(self, observation, state, key):
        x, state = self.norm(self.layer(observation), state)
        return self.drop(jax.nn.relu(x), key=key), state


class Weightless(linen.Module):
    def __call__(self, observation):
        return observation


class DropoutLinen(linen.Module):
    width: int

    @linen.compact
    def __call__(self, observation, train):
        return linen.Dropout(0.1, deterministic=not train)(jax.nn.relu(linen.Dense(self.width)(observation)))


wide = DropoutLinen(width=24)
