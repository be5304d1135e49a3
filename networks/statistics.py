"""Running means and variances. No constant in them has a unit, so they serve values of any size alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..environments.specs.spaces import MASK, Nest, Space, flatten, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.fixed_loops import change_if

OUTLIER = 20.0  # A value counts in statistics of observations and rewards as at most this many times the usual size.
_GLITCH = 1000.0  # An observed value this many deviations from the mean is taken for a glitch.
_MOST_GLITCHES = 0.25  # If a larger share of a batch is so far away, the feature has really moved.
_CLIP = 10.0
_SORTED_ROWS = 32
_ROUNDING = 2e-7  # of a float32, relative to its size
_SMALLEST_STD = 1e-18  # whose square a float32 can still hold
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
        """The standard deviation, which is never below the rounding of the mean, and never quite 0."""
        return jnp.maximum(jnp.sqrt(self.variance), jnp.maximum(_ROUNDING * jnp.abs(self.mean), _SMALLEST_STD))

    def update(self, values: jax.Array, axis_name: str | None = None, min_rate: float = 0.0) -> "Statistics":
        """Takes in `values` from all devices. A `min_rate` above 0 makes old batches fade."""
        values = values.reshape(-1, *self.mean.shape)
        mean, variance = mean_and_variance(values, axis_name)
        count = len(values) * (jax.lax.axis_size(axis_name) if axis_name else 1)
        rate = jnp.maximum(count / (self.weight + count), min_rate)
        shift = mean - self.mean
        merged = (1 - rate) * self.variance + rate * variance + rate * (1 - rate) * jnp.square(shift)
        return Statistics(self.weight + count, self.mean + rate * shift, merged)

    def normalize(self, values: jax.Array, epsilon: float = 0.0) -> jax.Array:
        """Standardises `values`, and clips them to ±10. Any `epsilon` is added to the variance."""
        std = jnp.where(epsilon > 0, jnp.sqrt(self.variance + epsilon), self.std)
        return jnp.clip((values - self.mean) / std, -_CLIP, _CLIP)


def mean_and_variance(values: jax.Array, axis_name: str | None) -> tuple[jax.Array, jax.Array]:
    """Returns both over the first axis and over all devices, which exchange numbers only once."""
    mean = values[0] + (values - values[0]).mean(axis=0)  # This is exact where all values are the same.
    variance = jnp.square(values - mean).mean(axis=0)
    if axis_name is None:
        return mean, variance
    means, variances = jax.lax.all_gather(jnp.stack([mean, variance]), axis_name, axis=1)
    return means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)


def typical_size(values: jax.Array) -> jax.Array:
    """Returns the lower quartile of the sizes that are not 0, over the first axis, or infinity if there are none.

    A few huge values do not move it. It looks at only some of the rows, since it has to sort them.
    """
    sizes = jnp.abs(_some_rows(values))
    quartile = (sizes > 0).sum(axis=0, keepdims=True) // 4
    return jnp.take_along_axis(jnp.sort(jnp.where(sizes > 0, sizes, jnp.inf), axis=0), quartile, axis=0)[0]


def _some_rows(values: jax.Array) -> jax.Array:
    return values[:: len(values) // _SORTED_ROWS | 1]  # An odd stride meets every step of a sequence in turn.


def observation_statistics(spec: EnvironmentSpec, pixels: bool = False) -> Nest:
    """Returns statistics for an observation's real-valued parts, and if asked, its pixels. Other parts get None."""
    return map_spaces(
        lambda part: Statistics.start(part.shape) if _is_measured(part, pixels) else None, spec.observation
    )


def has_statistics(spec: EnvironmentSpec, pixels: bool = False) -> bool:
    return any(_is_measured(space, pixels) for space in flatten(spec.observation, spec.observation))


def _is_measured(space: Space, pixels: bool) -> bool:
    return space.observed_dtype.kind == "f" or (pixels and space.is_image and not space.holds_codes)


def statistics_in(tree: Nest) -> list[Statistics]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Statistics))
    return [node for node in nodes if isinstance(node, Statistics)]


def normalize_observation(statistics: Nest, observation: Nest, epsilon: float = 0.0) -> Nest:
    """Standardises each part that has statistics. Until they have seen a value, its units are unknown, and it is 0."""

    def standardized(value: jax.Array, own: Statistics | None) -> jax.Array:
        if own is None:
            return value
        return jnp.where(own.weight > 0, own.normalize(value, epsilon), 0.0)

    def keep_sign(raw: jax.Array, scaled: jax.Array) -> jax.Array:
        if scaled is raw:
            return raw
        return jnp.where(raw > 0, jnp.maximum(scaled, _BARELY_ALLOWED), jnp.minimum(scaled, 0))

    normal = jax.tree.map(standardized, observation, statistics)
    if isinstance(normal, dict) and MASK in normal:  # A mask of floats must still allow what it allowed.
        normal[MASK] = jax.tree.map(keep_sign, observation[MASK], normal[MASK])
    return normal


def update_observation_statistics(statistics: Nest, observation: Nest, axis_name: str | None) -> Nest:
    def updated(value: jax.Array, own: Statistics | None) -> Statistics | None:
        return own and own.update(_without_outliers(own, value), axis_name)

    return jax.tree.map(updated, observation, statistics)


def _without_outliers(statistics: Statistics, values: jax.Array) -> jax.Array:
    """Clips values, so that a rare huge one cannot squash its feature for ever. Frequent ones soon widen the limit.

    Glitches are left out altogether, since replay draws each one many times, unless they fill much of the batch.
    A feature that has never varied has no limit. The first batch is measured against its own median.
    """
    values = values.reshape(-1, *statistics.mean.shape).astype(jnp.float32)
    known = statistics.mean, jnp.where(statistics.variance > 0, statistics.std, jnp.inf)

    def from_the_batch(_: object) -> tuple[jax.Array, jax.Array]:
        rows = jnp.sort(_some_rows(values), axis=0)
        return rows[len(rows) // 2], typical_size(rows - rows[len(rows) // 2])

    middle, size = change_if(statistics.weight == 0, from_the_batch, known)
    is_far = jnp.abs(values - middle) > _GLITCH * size
    values = jnp.where(is_far & (is_far.mean(axis=0) <= _MOST_GLITCHES), middle, values)
    return jnp.clip(values, middle - OUTLIER * size, middle + OUTLIER * size)
