"""Batch renormalisation (Ioffe, 2017), with the warm-up and limits that CrossQ gives it."""

import haiku as hk
import jax
import jax.numpy as jnp

from .modes import TRAINING

_EPSILON = 1e-3
_WARM_UP = 100_000  # training passes in which it is plain batch norm
_LARGEST_SCALE, _LARGEST_SHIFT = 3.0, 5.0


class BatchRenorm(hk.Module):
    """In training, outputs follow the running statistics, and gradients follow those of the batch."""

    def __init__(self, momentum: float = 0.99) -> None:
        super().__init__()
        self._momentum = momentum

    def __call__(self, x: jax.Array) -> jax.Array:
        size = x.shape[-1:]
        scale, offset = hk.get_parameter("scale", size, init=jnp.ones), hk.get_parameter("offset", size, init=jnp.zeros)
        mean, variance = hk.get_state("mean", size, init=jnp.zeros), hk.get_state("variance", size, init=jnp.ones)
        passes, std = hk.get_state("passes", (), init=jnp.zeros), jnp.sqrt(variance + _EPSILON)
        if not TRAINING.get() or hk.running_init():
            return (x - mean) * (scale / std) + offset

        own_mean, own_variance = x.mean(axis=0), x.var(axis=0)
        own_std, is_warm = jnp.sqrt(own_variance + _EPSILON), passes >= _WARM_UP
        rescale = jnp.where(is_warm, jnp.clip(own_std / std, 1 / _LARGEST_SCALE, _LARGEST_SCALE), 1.0)
        shift = jnp.where(is_warm, jnp.clip((own_mean - mean) / std, -_LARGEST_SHIFT, _LARGEST_SHIFT), 0.0)
        rescale, shift = jax.lax.stop_gradient((rescale, shift))

        rate = jnp.maximum(1 - self._momentum, 1 / (passes + 1))
        hk.set_state("mean", mean + rate * (own_mean - mean))
        hk.set_state("variance", variance + rate * (own_variance - variance))
        hk.set_state("passes", jnp.minimum(passes + 1, _WARM_UP))
        return (x - own_mean) * (scale * rescale / own_std) + (scale * shift + offset)
