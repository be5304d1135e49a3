"""Convolutional networks on images [B, H, W, C]."""

import haiku as hk
import jax
import jax.numpy as jnp

_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride
_SMALL_IMAGE_LAYERS = ((16, 3, 1), (32, 4, 2))
_SMALLEST_NATURE_IMAGE = 36


class Convolution(hk.Module):
    """An unpadded convolution whose square kernel is a multiple of its stride."""

    def __init__(self, channels: int, kernel: int, stride: int = 1, gain: float = 2.0) -> None:
        super().__init__()
        self._channels, self._kernel, self._stride, self._gain = channels, kernel, stride, gain

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self._kernel, self._kernel, x.shape[-1], self._channels)
        w = hk.get_parameter("w", shape, x.dtype, init=hk.initializers.VarianceScaling(self._gain, "fan_in", "uniform"))
        b = hk.get_parameter("b", (self._channels,), x.dtype, init=jnp.zeros)
        # Inside a scan, which is where the learner works, XLA's own is five times slower on a CPU.
        if jax.default_backend() == "cpu":
            return convolve_as_product(x, w, self._stride) + b
        return convolve(x, w, self._stride) + b


def convolve(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    return jax.lax.conv_general_dilated(x, w, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve_as_product(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    """Cut the image into blocks of one stride, join each output's blocks, and multiply once."""
    span, rows, columns = len(w) // stride, x.shape[1] // stride, x.shape[2] // stride
    blocks = x[:, : rows * stride, : columns * stride].reshape(len(x), rows, stride, columns, stride, -1)
    blocks = blocks.swapaxes(2, 3).reshape(len(x), rows, columns, -1)
    height, width = rows - span + 1, columns - span + 1
    patches = [blocks[:, top : top + height, left : left + width] for top in range(span) for left in range(span)]
    weights = w.reshape(span, stride, span, stride, -1).swapaxes(1, 2).reshape(-1, w.shape[-1])
    return jnp.concatenate(patches, axis=-1) @ weights


def nature(x: jax.Array) -> jax.Array:
    """The layers of Mnih et al. (2015), or two smaller ones where those would not fit."""
    for layer in _SMALL_IMAGE_LAYERS if min(x.shape[1:3]) < _SMALLEST_NATURE_IMAGE else _NATURE_LAYERS:
        x = jax.nn.relu(Convolution(*layer)(x))
    return x


def resnet(x: jax.Array) -> jax.Array:
    """IMPALA's deep torso (Espeholt et al., 2018)."""

    def padded(x: jax.Array, channels: int) -> jax.Array:
        return Convolution(channels, 3, gain=1.0)(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))

    for channels in (16, 32, 32):
        x = hk.max_pool(padded(x, channels), (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for _ in range(2):
            x = x + padded(jax.nn.relu(padded(jax.nn.relu(x), channels)), channels)
    return jax.nn.relu(x)
