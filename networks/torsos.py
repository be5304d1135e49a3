"""Torsos turn a batch of observations into a batch of feature vectors. Call them inside a `Network`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from ..configs.agent import NetworkConfig
from ..environments.specs.spaces import Nest, Space, flatten, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from ..runtime.references import resolve
from ..runtime.users_code import blaming, users_line
from .convolutions import nature, resnet
from .libraries.modules import from_module, library_of, refusing_untrained_modules
from .linear import Linear
from .modes import TRAINING, note_features
from .precision import marking_products
from .renormalization import BatchRenorm
from .views import policy_view, value_view

FAN_IN = hk.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
UNIT_VARIANCE = hk.initializers.VarianceScaling(1.0, "fan_in", "uniform")
KEEP_VARIANCE = hk.initializers.VarianceScaling(2.0, "fan_in", "uniform")
_LARGEST_PLAIN_CODE = 10.0


def torso(
    observation: Nest,
    spec: EnvironmentSpec,
    config: NetworkConfig,
    action: jax.Array | None = None,
    w_init: hk.initializers.Initializer = FAN_IN,
    *,
    for_value: bool = False,
    layers: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Returns features [B, F] of an observation, and of an action if one is given.

    It reads the config's `policy_keys`; or with an action or `for_value`, its `value_keys`.
    `layers` takes the place of the dense layers.
    """
    view = (value_view if for_value or action is not None else policy_view)(spec, config)
    hidden = set() if view is spec else spec.observation.keys() - view.observation.keys()
    observation = observation if view is spec else {key: observation[key] for key in view.observation}
    observation, spaces = view.without_mask(observation), view.declared().observation  # Only heads get info's mask.
    with marking_products(config.products == "bfloat16"):
        if config.network:
            x = _users_torso(config.network, observation, hidden)
        else:
            parts = map_spaces(lambda space, value: _encode(space, value, config), spaces, observation)
            x = jnp.concatenate(flatten(spaces, parts), axis=-1)
        x = x if action is None else jnp.concatenate([x, action], axis=-1)
        if layers:
            x = layers(x)
        elif action is not None or not config.network:
            x = dense_layers(x, config, w_init)
        return note_features(x)


def encode_action(spaces: Nest, action: Nest) -> jax.Array:
    """Returns any actions as vectors [B, F]: choices one-hot, and bounded parts clipped to their bounds."""

    def part(space: Space, value: jax.Array) -> jax.Array:
        if not space.is_continuous:
            return _encode(space, jnp.asarray(value), NetworkConfig())
        return jnp.clip(value, -1.0, 1.0) if space.is_bounded else jnp.asarray(value)

    return jnp.concatenate(flatten(spaces, map_spaces(part, spaces, action)), axis=-1)


def dense_layers(x: jax.Array, config: NetworkConfig, w_init: hk.initializers.Initializer = FAN_IN) -> jax.Array:
    """Applies the config's hidden layers, each with its normalisation and activation."""
    # Random biases spread the first layer's kinks, which would otherwise all pass through the origin. Without them,
    # tanh layers would start as an odd function, and be slow to learn an even one of standardised observations.
    has_random_biases = w_init in (FAN_IN, UNIT_VARIANCE) or config.activation == "tanh"
    for depth, size in enumerate(config.hidden_sizes):
        x = BatchRenorm()(x) if config.normalization == "renorm" else x
        bound = 1 / math.sqrt(x.shape[-1])
        b_init = hk.initializers.RandomUniform(-bound, bound) if has_random_biases else None
        # The first layer reads observations, whose small differences rounding could hide.
        with marking_products(config.products == "auto" and depth > 0):
            x = Linear(size, w_init=w_init, b_init=b_init)(x)
        if config.normalization == "layer":
            x = hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)(x)
        elif config.normalization == "batch":
            x = hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.99)(x, TRAINING.get())
        x = getattr(jax.nn, config.activation)(x)
    return BatchRenorm()(x) if config.normalization == "renorm" else x


def _users_torso(reference: str, observation: Nest, hidden: set[str]) -> jax.Array:
    named = resolve(reference)
    function: Any = from_module(named) if library_of(named) else named
    if not callable(function):
        raise TroupeError(f"network {reference} must be a function from observations to features.")
    with blaming(named, f"network {reference} fails on observations of shape {jax.tree.map(jnp.shape, observation)}"):
        function = function() if inspect.isclass(function) else function
        options = {"is_training": TRAINING.get()} if "is_training" in inspect.signature(function).parameters else {}
        try:
            with refusing_untrained_modules():
                features = function(observation, **options)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if not isinstance(observation, dict):
                raise
            raise TroupeError(f"network {reference} {_failure_on_dict(error, observation, hidden)}") from None
    shape = getattr(features, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != len(jax.tree.leaves(observation)[0]):
        found = type(features).__name__ if shape is None else f"shape {shape}"
        raise TroupeError(f"network {reference} returned {found}. Return features of shape [batch, features].")
    return features


def _failure_on_dict(error: Exception, observation: dict[str, Any], hidden: set[str]) -> str:
    given = f"the key{'s' * (len(observation) > 1)} {', '.join(map(repr, observation))}"
    if isinstance(error, KeyError) and str(error) in map(repr, hidden):
        return (
            f"reads {error} at {users_line(error)}, but is given only {given}. The same torso serves the policy, which "
            "gets the observation's --policy-keys (by default all but the privileged ones), and the critics, which get "
            f"its --value-keys. Name the key there, or read it only `if {error} in observation`."
        )
    return (
        f"fails at {users_line(error)}, with {type(error).__name__}: {error}\n"
        f"The observation is a Dict, so the network is given a dict with {given}. If it expects one array, have "
        f"it take a part, as in observation[{next(iter(observation))!r}], or join the parts with jnp.concatenate."
    )


def _encode(space: Space, value: jax.Array, config: NetworkConfig) -> jax.Array:
    if not space.is_continuous:
        categories = space.categories.ravel()
        owner = np.repeat(np.arange(space.size), categories)
        category = np.concatenate([np.arange(count) for count in categories])
        return (value.reshape(len(value), -1)[:, owner] == category).astype(jnp.float32)
    if space.holds_codes:  # Codes are not scaled, but a count that grows large must not swamp the rest.
        value = value.astype(jnp.float32)
        value = jnp.minimum(value, _LARGEST_PLAIN_CODE) + jnp.log1p(jax.nn.relu(value - _LARGEST_PLAIN_CODE))
    elif value.dtype == jnp.uint8:
        value = value.astype(jnp.float32) / np.float32(np.clip(space.high.max(), 1, 255))
    if space.is_image and config.image_torso != "flatten":
        image = jnp.moveaxis(value, 1, -1) if space.channels_first else value
        image = image.reshape(*image.shape[:3], -1)
        value = resnet(image) if config.image_torso == "resnet" else nature(image)
    return value.reshape(len(value), -1)
