"""Random shifts of images, as in DrQ (Kostrikov et al., 2021)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...environments.specs.spaces import Nest, Space, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners import LossInputs, Prepared
from ...replay import Trajectory


def shifting_prepare(spec: EnvironmentSpec, most: int) -> Callable[..., Prepared]:
    return functools.partial(_prepare, spec, most)


def _prepare(spec: EnvironmentSpec, most: int, step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
    """A transition's two observations move apart. A sequence moves as a whole, or its steps would no longer join up."""
    batch, key = step.batch, jax.random.fold_in(step.key, 1)  # the agent's own `prepare` gets the key itself
    now, later = jax.random.randint(key, (2, batch.size, 2), -most, most + 1)
    later = now if isinstance(batch, Trajectory) else later
    observation, following = _shifted(spec, batch.observation, now), _shifted(spec, batch.next_observation, later)
    return Prepared(batch._replace(observation=observation, next_observation=following))


def _shifted(spec: EnvironmentSpec, observation: Nest, offsets: jax.Array) -> Nest:
    """The pixels at an edge fill what comes into view."""

    def shift(space: Space, image: jax.Array, offset: jax.Array) -> jax.Array:
        first = image.ndim - len(space.shape) + space.channels_first
        for axis, distance in zip((first, first + 1), offset, strict=True):
            image = jnp.take(image, jnp.arange(image.shape[axis]) + distance, axis=axis, mode="clip")
        return image

    def part(space: Space, batch: jax.Array) -> jax.Array:
        return jax.vmap(functools.partial(shift, space))(batch, offsets) if space.is_image else batch

    return map_spaces(part, spec.observation, observation)
