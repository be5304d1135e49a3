"""`random_shift` moves each image by a few pixels before the agent learns from it (Kostrikov et al., 2021)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...configs.agent import OffPolicyConfig
from ...environments.specs.spaces import Nest, Space, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners import LossInputs, Prepared
from ...replay import Trajectory
from ...runtime.errors import TroupeError
from ..agent import Agent


def with_random_shifts(agent: Agent, spec: EnvironmentSpec) -> Agent:
    if not (isinstance(agent.config, OffPolicyConfig) and agent.config.random_shift):
        return agent
    if not spec.has_images:
        raise TroupeError("random_shift moves images, and this observation has no image. Leave random_shift out.")
    return agent.extend(prepare=functools.partial(shift_images, spec))


def shift_images(spec: EnvironmentSpec, step: LossInputs[Any], config: OffPolicyConfig, networks: Any) -> Prepared:
    """A transition's two observations move apart. A sequence moves as a whole, or its steps would no longer join up."""

    def shifted(batch: Any, number: int) -> Any:
        key, most = (
            jax.random.fold_in(step.key, number),
            config.random_shift,
        )  # The agent's own steps use the key itself.
        now, later = jax.random.randint(key, (2, batch.size, 2), -most, most + 1)
        following = _shifted(spec, batch.next_observation, now if isinstance(batch, Trajectory) else later)
        return batch._replace(observation=_shifted(spec, batch.observation, now), next_observation=following)

    batches = {name: shifted(batch, number) for number, (name, batch) in enumerate(step.batches.items(), 2)}
    return Prepared(shifted(step.batch, 1), batches=batches)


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
