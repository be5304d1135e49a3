"""Running means and variances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..environments.specs.spaces import MASK, Nest, Space, map_spaces
from ..environments.specs.spec import EnvironmentSpec

_CLIP = 10.0
_BARELY_ALLOWED = 1e-6


class Statistics(NamedTuple):
    """A running mean and variance."""

    weight: jax.Array  # how many values have been seen
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def start(cls, shape: tuple[int, ...] = ()) -> "Statistics":
        """Returns the statistics before any value, with mean 0 and variance 1."""
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    @property
    def std(self) -> jax.Array:
        """The standard deviation, never quite 0."""
        return jnp.sqrt(self.variance + 1e-8)

    def update(self, values: jax.Array, axis_name: str | None = None, min_rate: float = 0.0) -> "Statistics":
        """Takes in `values` from all devices. A `min_rate` above 0 makes old batches fade."""
        values = values.reshape(-1, *self.mean.shape)
        mean, variance = mean_and_variance(values, axis_name)
        count = len(values) * (jax.lax.axis_size(axis_name) if axis_name else 1)
        rate = jnp.maximum(count / (self.weight + count), min_rate)
        shift = mean - self.mean
        merged = (1 - rate) * self.variance + rate * variance + rate * (1 - rate) * jnp.square(shift)
        return Statistics(self.weight + count, self.mean + rate * shift, merged)

    def normalize(self, values: jax.Array) -> jax.Array:
        """Standardises `values`, and clips them to ±10."""
        return jnp.clip((values - self.mean) / self.std, -_CLIP, _CLIP)


def mean_and_variance(values: jax.Array, axis_name: str | None) -> tuple[jax.Array, jax.Array]:
    """Returns both over the first axis and over all devices, which exchange numbers only once."""
    mean = values.mean(axis=0)
    variance = jnp.square(values - mean).mean(axis=0)
    if axis_name is None:
        return mean, variance
    means, variances = jax.lax.all_gather(jnp.stack([mean, variance]), axis_name, axis=1)
    return means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)


def observation_statistics(spec: EnvironmentSpec, pixels: bool = False) -> Nest:
    """Returns statistics for an observation's real-valued parts, and if asked, its pixels. Other parts get None."""

    def start(space: Space) -> Statistics | None:
        is_wanted = space.observed_dtype.kind == "f" or (pixels and space.is_image and not space.holds_codes)
        return Statistics.start(space.shape) if is_wanted else None

    return map_spaces(start, spec.observation)


def statistics_in(tree: Nest) -> list[Statistics]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Statistics))
    return [node for node in nodes if isinstance(node, Statistics)]


def normalize_observation(statistics: Nest, observation: Nest) -> Nest:
    def keep_sign(raw: jax.Array, scaled: jax.Array) -> jax.Array:
        if scaled is raw:
            return raw
        return jnp.where(raw > 0, jnp.maximum(scaled, _BARELY_ALLOWED), jnp.minimum(scaled, 0))

    normal = jax.tree.map(lambda value, own: value if own is None else own.normalize(value), observation, statistics)
    if isinstance(normal, dict) and MASK in normal:  # A mask of floats must still allow what it allowed.
        normal[MASK] = jax.tree.map(keep_sign, observation[MASK], normal[MASK])
    return normal


def update_observation_statistics(statistics: Nest, observation: Nest, axis_name: str | None) -> Nest:
    return jax.tree.map(lambda value, own: own and own.update(value, axis_name), observation, statistics)
