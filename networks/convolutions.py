"""Convolutional networks on images [B, H, W, C]."""

import haiku as hk
import jax
import jax.numpy as jnp

_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride
_SMALL_IMAGE_LAYERS = ((16, 3, 1), (32, 4, 2))
_SMALLEST_NATURE_IMAGE = 36
_USUAL_AXES = ("NHWC", "HWIO", "NHWC")


class Convolution(hk.Module):
    """An unpadded convolution whose square kernel is a multiple of its stride."""

    def __init__(self, channels: int, kernel: int, stride: int = 1, gain: float = 2.0) -> None:
        super().__init__()
        self._channels, self._kernel, self._stride, self._gain = channels, kernel, stride, gain

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self._kernel, self._kernel, x.shape[-1], self._channels)
        w = hk.get_parameter("w", shape, x.dtype, init=hk.initializers.VarianceScaling(self._gain, "fan_in", "uniform"))
        b = hk.get_parameter("b", (self._channels,), x.dtype, init=jnp.zeros)
        return (convolve_on_cpu if jax.default_backend() == "cpu" else convolve)(x, w, self._stride) + b


def convolve(x: jax.Array, w: jax.Array, stride: int = 1, axes: tuple[str, str, str] = _USUAL_AXES) -> jax.Array:
    return jax.lax.conv_general_dilated(x, w, (stride, stride), "VALID", dimension_numbers=axes)


def convolve_on_cpu(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    """Each block of one stride becomes a pixel, since the gradient of a strided convolution is mostly zeros."""
    span, rows, columns = len(w) // stride, x.shape[1] // stride, x.shape[2] // stride
    blocks = x[:, : rows * stride, : columns * stride].reshape(len(x), rows, stride, columns, stride, -1)
    blocks = blocks.swapaxes(2, 3).reshape(len(x), rows, columns, -1)
    weights = w.reshape(span, stride, span, stride, -1).swapaxes(1, 2).reshape(span, span, -1, w.shape[-1])
    return _unstrided(blocks, weights)


@jax.custom_jvp
def _unstrided(x: jax.Array, w: jax.Array) -> jax.Array:
    """Inside a scan, XLA has a fast kernel for the usual order of axes alone, and its own gradients have others.

    So each tangent is given the order that JAX transposes into the usual one.
    """
    return convolve(x, w)


def _along_image(tangent: jax.Array, _: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    return convolve(tangent, w.swapaxes(2, 3), axes=("NHWC", "HWOI", "NHWC"))


def _along_weights(tangent: jax.Array, _: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    by_place = convolve(x.transpose(3, 1, 2, 0), tangent.transpose(2, 0, 1, 3), axes=("CHWN", "IHWO", "HWNC"))
    return by_place.transpose(2, 0, 1, 3)


_unstrided.defjvps(_along_image, _along_weights)


def nature(x: jax.Array) -> jax.Array:
    """Applies the layers of Mnih et al. (2015), or two smaller ones where those would not fit."""
    for layer in _SMALL_IMAGE_LAYERS if min(x.shape[1:3]) < _SMALLEST_NATURE_IMAGE else _NATURE_LAYERS:
        x = jax.nn.relu(Convolution(*layer)(x))
    return x


def resnet(x: jax.Array) -> jax.Array:
    """Applies IMPALA's deep torso (Espeholt et al., 2018)."""

    def padded(x: jax.Array, channels: int) -> jax.Array:
        return Convolution(channels, 3, gain=1.0)(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))

    for channels in (16, 32, 32):
        x = hk.max_pool(padded(x, channels), (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for _ in range(2):
            x = x + padded(jax.nn.relu(padded(jax.nn.relu(x), channels)), channels)
    return jax.nn.relu(x)
