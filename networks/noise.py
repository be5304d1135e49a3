"""Noisy layers: each weight has a learned deviation, and the noise explores (Fortunato et al., 2018)."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .linear import Linear, product


def noisy_layers(initial_noise: float, key: jax.Array | None = None) -> contextlib.AbstractContextManager[None]:
    """Inside a `Network`: the dense layers that run in this context get factorised noise, drawn for each row.

    It comes from `key`, or in the loss that trains the network, from that loss's. With neither, there is none.
    """
    key, layers = hk.maybe_next_rng_key() if key is None else key, itertools.count()

    def add_noise(call: Callable[..., jax.Array], arguments: Any, options: Any, context: hk.MethodContext) -> jax.Array:
        y = call(*arguments, **options)
        if key is None or context.method_name != "__call__" or not isinstance(context.module, Linear | hk.Linear):
            return y
        x = jnp.asarray(arguments[0])
        inputs, outputs = x.shape[-1], y.shape[-1]
        start = hk.initializers.Constant(initial_noise / math.sqrt(inputs))
        w = hk.get_parameter("w_noise", (inputs, outputs), init=start)
        b = hk.get_parameter("b_noise", (outputs,), init=start)
        draws = jax.random.normal(jax.random.fold_in(key, next(layers)), (*x.shape[:-1], inputs + outputs))
        of_inputs, of_outputs = jnp.split(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)), [inputs], axis=-1)
        return y + (product(x * of_inputs, w) + b) * of_outputs

    return hk.intercept_methods(add_noise)
