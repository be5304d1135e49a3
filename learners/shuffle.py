"""Shuffles on the device. Sorting random numbers would take longer to compile and run than a small update."""

import jax
import jax.numpy as jnp

_ROUNDS = 24  # each halves the chance that two rows are still as far apart as they began


def random_orders(key: jax.Array, orders: int, size: int) -> jax.Array:
    """Returns permutations [orders, size], by the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012)."""

    def swap_or_not(rows: jax.Array, draws: jax.Array) -> tuple[jax.Array, None]:
        pivot, salt = draws
        partners = jnp.where(pivot >= rows, pivot - rows, pivot + size - rows)
        return jnp.where(_coin(jnp.maximum(rows, partners) ^ salt), partners, rows), None

    draws = jax.random.bits(key, (_ROUNDS, 2, orders, 1), jnp.uint32)
    draws = jnp.stack([draws[:, 0] % size, draws[:, 1]], axis=1)
    rows = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (orders, size))
    return jax.lax.scan(swap_or_not, rows, draws)[0].astype(jnp.int32)


def _coin(bits: jax.Array) -> jax.Array:
    """Returns the top bit of MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35) >= jnp.uint32(2**31)
