"""A linear layer whose weight gradient suits the CPU, and learned noise for such layers."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier

READS_TRANSPOSED = jax.__version_info__ >= (0, 12)  # whether XLA's fast products take a transposed left side


class Linear(hk.Module):
    """A dense layer. It has the parameters of `hk.Linear`, under the same names."""

    def __init__(
        self,
        size: int,
        w_init: hk.initializers.Initializer,
        b_init: hk.initializers.Initializer | None = None,
        name: str | None = None,
        with_bias: bool = True,
    ) -> None:
        super().__init__(name=name)
        self._size, self._w_init, self._b_init = size, w_init, b_init or jnp.zeros
        self._has_bias = with_bias

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        w = hk.get_parameter("w", (x.shape[-1], self._size), x.dtype, init=self._w_init)
        y = product(x, w)
        if not self._has_bias:
            return y
        b = hk.get_parameter("b", (self._size,), x.dtype, init=self._b_init)
        return y + jnp.broadcast_to(b, y.shape)


def product(x: jax.Array, w: jax.Array) -> jax.Array:
    """Computes `x @ w`. The weights' gradient is xᵀg, which has no fast kernel on a CPU unless `READS_TRANSPOSED`.

    So the smaller of the two is then transposed in memory: x, or else g, and the gradient is (gᵀx)ᵀ.
    """
    # JAX may ask for the derivatives after the block that sets a precision has ended.
    return jnp.dot(x, w) if READS_TRANSPOSED else _product(jax.config.values["jax_default_matmul_precision"], x, w)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(precision: str | None, x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.dot(x, w, precision=precision)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(precision: str | None, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, w), (of_x, of_w) = primals, tangents
    terms = [] if isinstance(of_x, SymbolicZero) else [jnp.dot(of_x, w, precision=precision)]
    terms += [] if isinstance(of_w, SymbolicZero) else [_along_weights(x, of_w, precision)]
    return _product(precision, x, w), functools.reduce(jnp.add, terms)


def _along_weights(x: jax.Array, tangent: jax.Array, precision: str | None) -> jax.Array:
    """Computes `x @ tangent` so that JAX transposes it into that form. The barriers keep XLA from undoing that."""
    rows, (inputs, outputs) = x.reshape(-1, x.shape[-1]), tangent.shape
    # The back end is asked only here, since that starts JAX, and a run first chooses its threads.
    if jax.default_backend() != "cpu" or outputs == 1:
        return jnp.dot(x, tangent, precision=precision)
    if inputs <= outputs or 4 * len(rows) < outputs:  # With few rows, transposing the result would cost the most.
        y = jnp.einsum("ib,io->bo", optimization_barrier(rows.T), tangent, precision=precision)
    else:
        y = optimization_barrier(jnp.einsum("oi,bi->ob", optimization_barrier(tangent.T), rows, precision=precision)).T
    return y.reshape(*x.shape[:-1], outputs)


def noisy_layers(initial_noise: float, key: jax.Array | None = None) -> contextlib.AbstractContextManager[None]:
    """Gives factorised noise, drawn for each row, to the dense layers in this context (Fortunato et al., 2018).

    Use it inside a `Network`. The noise comes from `key`, or else from the loss that trains the network, if any.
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
