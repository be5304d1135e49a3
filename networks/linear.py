"""Haiku's linear layer, with a weight gradient that suits the CPU."""

import math

import haiku as hk
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier


class Linear(hk.Module):
    """It has the parameters of `hk.Linear`, under the same names."""

    def __init__(
        self,
        size: int,
        w_init: hk.initializers.Initializer,
        b_init: hk.initializers.Initializer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._size, self._w_init, self._b_init = size, w_init, b_init or jnp.zeros

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        w = hk.get_parameter("w", (x.shape[-1], self._size), x.dtype, init=self._w_init)
        b = hk.get_parameter("b", (self._size,), x.dtype, init=self._b_init)
        product = _narrowing_product(x, w) if _gains_by_transposing(x, w) else jnp.dot(x, w)
        return product + jnp.broadcast_to(b, product.shape)


def _gains_by_transposing(x: jax.Array, w: jax.Array) -> bool:
    """With few rows, transposing the result costs more than the faster product saves."""
    rows, (inputs, outputs) = math.prod(x.shape[:-1]), w.shape
    has_enough_rows = not jax.export.is_symbolic_dim(rows) and 4 * rows >= outputs
    return 1 < outputs < inputs and has_enough_rows


@jax.custom_jvp
def _narrowing_product(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`, for fewer outputs than inputs.

    The weights' gradient is xᵀg, and XLA's fast products cannot read their left side transposed. Here g is the smaller
    of the two, so it is transposed in memory, and the gradient is (gᵀx)ᵀ.
    """
    return jnp.dot(x, w)


def _along_weights(tangent: jax.Array, _: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ tangent`, written so that JAX transposes it into that form. The barriers keep XLA from folding it back."""
    if jax.default_backend() != "cpu":  # asked only here, since it starts JAX, and a run first chooses its threads
        return jnp.dot(x, tangent)
    rows = x.reshape(-1, x.shape[-1])
    transposed = jnp.einsum("oi,bi->ob", optimization_barrier(tangent.T), rows)
    return optimization_barrier(transposed).T.reshape(*x.shape[:-1], w.shape[1])


_narrowing_product.defjvps(lambda tangent, _, x, w: jnp.dot(tangent, w), _along_weights)
