"""Computes JAX's random numbers without a loop.

On a CPU, JAX hashes a key in a loop of five turns, each of which is several kernels. That takes longer than a small
policy does. Written out, the hash gives the same bits, and XLA fuses it with whatever uses them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.interpreters.mlir import lower_fun

from .private import lower_with_rule

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def lower_unrolled(function: Any, *inputs: Any, is_on_cpu: bool = False) -> jax.stages.Lowered:
    """Does `function.lower(*inputs)` for a jitted function. The process's other programs keep JAX's own form."""
    if is_on_cpu or jax.default_backend() == "cpu":
        return lower_with_rule(function.trace(*inputs), threefry2x32_p, _RULE)
    return function.lower(*inputs)


def _threefry(*words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Hashes two words with a key of two words, by Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    *keys, first, second = jnp.broadcast_arrays(*words)
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    first, second = lax.add(first, keys[0]), lax.add(second, keys[1])
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            first = lax.add(first, second)
            high = lax.shift_left(second, np.uint32(distance))
            low = lax.shift_right_logical(second, np.uint32(32 - distance))
            second = lax.bitwise_xor(first, lax.bitwise_or(high, low))
        first = lax.add(first, keys[group % 3])
        second = lax.add(second, lax.add(keys[(group + 1) % 3], np.uint32(group)))
    return first, second


_RULE = lower_fun(_threefry, multiple_results=True)
