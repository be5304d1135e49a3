"""Heads, and the networks made of one torso and one head."""

import math
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from ..configs.agent import NetworkConfig
from ..environments.specs.masks import allowed_actions
from ..environments.specs.spaces import Nest, Space, describe, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from .distributions import FORBIDDEN, ActionDistribution, Categorical, Choice, Gaussian
from .linear import Linear
from .network import Network
from .torsos import FAN_IN, UNIT_VARIANCE, torso

_MEAN_LIMIT = 1.25
_NEAR_ZERO = hk.initializers.VarianceScaling(1e-4, "fan_in", "uniform")


def linear_head(features: jax.Array, size: int, name: str | None = None) -> jax.Array:
    """Applies one linear layer of `size` outputs."""
    return Linear(size, w_init=FAN_IN, name=name)(features)


def mask_actions(preferences: jax.Array, observation: Nest, spec: EnvironmentSpec) -> jax.Array:
    """Sets those logits or values [..., A] that the observation's `action_mask` forbids to a huge negative."""
    if not spec.has_mask:
        return preferences
    if not spec.is_discrete:
        raise TroupeError(
            f"mask_actions is for one Discrete choice. For {describe(spec.action)}, use distribution_head."
        )
    return jnp.where(allowed_actions(spec, observation, jnp)[..., 0, :], preferences, FORBIDDEN)


def dueling_head(features: jax.Array, num_actions: int, outputs: int, dueling: bool) -> jax.Array:
    """Returns [..., A, outputs]. When duelling, that is a value plus advantages of mean zero (Wang et al., 2016)."""
    values = linear_head(features, num_actions * outputs).reshape(*features.shape[:-1], num_actions, outputs)
    if not dueling:
        return values
    return linear_head(features, outputs)[..., None, :] + values - values.mean(axis=-2, keepdims=True)


def distribution_head(
    features: jax.Array, observation: Nest, spec: EnvironmentSpec, initial_scale: float = 1.0
) -> ActionDistribution:
    """Returns a distribution over any action space. It starts nearly uniform, or centred with the given scale."""

    def part(space: Space, allowed: jax.Array | None) -> Categorical | Gaussian:
        if space.is_continuous:
            layer = Linear(space.size, w_init=_NEAR_ZERO, name="mean")
            with hk.name_scope(f"{layer.name}_spread"):
                start = hk.initializers.Constant(math.log(initial_scale))
                scale = jnp.exp(hk.get_parameter("log_scale", [space.size], init=start))
            loc = layer(features)
            if space.is_bounded:  # Far outside, every sample would clip to the same action, and learning would stall.
                loc = _MEAN_LIMIT * jnp.tanh(loc / _MEAN_LIMIT)
            return Gaussian(loc, jnp.broadcast_to(scale, loc.shape))
        logits = choice_logits(features, space, allowed)
        return Choice(logits) if space.kind == "Discrete" else Categorical(logits)

    return ActionDistribution(map_spaces(part, spec.action, allowed_actions(spec, observation, jnp)))


def choice_logits(features: jax.Array, space: Space, allowed: jax.Array | None) -> jax.Array:
    """Returns logits [..., choices, categories]. Those that a choice lacks, or that are not `allowed`, are masked."""
    exists = np.arange(space.categories.max()) < space.categories.reshape(-1, 1)
    logits = Linear(exists.size, w_init=_NEAR_ZERO, name="logits")(features)
    logits = logits.reshape(*features.shape[:-1], *exists.shape)
    if allowed is None and exists.all():
        return logits
    return jnp.where(exists if allowed is None else allowed, logits, FORBIDDEN)


def stochastic_policy(
    spec: EnvironmentSpec, config: NetworkConfig, initial_scale: float = 1.0
) -> Network[ActionDistribution]:
    """Returns a network from an observation to an `ActionDistribution`."""

    def policy(observation: Nest) -> ActionDistribution:
        return distribution_head(torso(observation, spec, config), observation, spec, initial_scale)

    return Network(policy, spec.blank_observation(1))


def deterministic_policy(spec: EnvironmentSpec, config: NetworkConfig) -> Network[jax.Array]:
    """Returns a network from an observation to an action [B, D] in [-1, 1]."""
    size = spec.action_size

    def policy(observation: Nest) -> jax.Array:
        return jnp.tanh(_torso_and_head(observation, spec, config, size))

    return Network(policy, spec.blank_observation(1))


def critics(
    spec: EnvironmentSpec, config: NetworkConfig, count: int = 1, atoms: int | None = None
) -> Network[jax.Array]:
    """Returns independent critics, from an observation and an action to values [count, B] or logits [count, B, atoms].

    Called with `first=n`, only the first n critics run.
    """

    def critic(observation: Nest, action: jax.Array, first: int = count) -> jax.Array:
        action = jax.nn.one_hot(action, spec.num_actions) if spec.is_discrete else action
        outputs = [_torso_and_head(observation, spec, config, atoms or 1, action=action) for _ in range(first)]
        return jnp.stack(outputs) if atoms else jnp.stack(outputs)[..., 0]

    return Network(critic, spec.blank_observation(1), spec.blank_action(1))


def discrete_critics(spec: EnvironmentSpec, config: NetworkConfig, count: int = 1) -> Network[jax.Array]:
    """Returns independent critics, from an observation to every action's value [count, B, A], with masks applied."""

    def critic(observation: Nest) -> jax.Array:
        values = [_torso_and_head(observation, spec, config, spec.num_actions, for_value=True) for _ in range(count)]
        return mask_actions(jnp.stack(values), observation, spec)

    return Network(critic, spec.blank_observation(1))


def _torso_and_head(observation: Nest, spec: EnvironmentSpec, config: NetworkConfig, size: int, **options: Any) -> Any:
    """With `FAN_IN`'s smaller first weights, TD3 would take longer to learn."""
    features = torso(observation, spec, config, w_init=UNIT_VARIANCE, **options)
    return Linear(size, w_init=UNIT_VARIANCE)(features)
