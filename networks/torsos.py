"""Torsos turn a batch of observations into a batch of feature vectors. Call them inside a `Network`."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np

from ..configs.agent import NetworkConfig
from ..environments.specs.spaces import Nest, Space, flatten, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from ..runtime.references import resolve
from ..runtime.users_code import blaming, users_line
from .convolutions import Convolution, nature, resnet
from .libraries.modules import from_module, is_module
from .libraries.untrained import refusing_untrained_modules
from .linear import Linear
from .modes import bfloat16_products, is_training
from .network import note_features
from .renormalization import BatchRenorm
from .views import policy_view, seen_through, value_view

FAN_IN = hk.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
UNIT_VARIANCE = hk.initializers.VarianceScaling(1.0, "fan_in", "uniform")
KEEP_VARIANCE = hk.initializers.VarianceScaling(2.0, "fan_in", "uniform")
_PLAIN_CODES = 10.0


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
    """Features [B, F] of an observation, and of an action if one is given.

    It reads the config's `policy_keys`; or with an action or `for_value`, its `value_keys`.
    `layers` takes the place of the dense layers.
    """
    view = (value_view if for_value or action is not None else policy_view)(spec, config)
    all_keys = list(spec.observation) if isinstance(spec.observation, dict) else []
    observation, spec = observation if view is spec else seen_through(view, observation), view
    observation, spec = spec.without_mask(observation), spec.declared()  # a mask from `info` is for heads alone
    with _products_in(config.products):
        x = _as_vectors(observation, spec, config, all_keys)
        x = x if action is None else jnp.concatenate([x, action], axis=-1)
        if layers:
            x = layers(x)
        elif action is not None or not config.network:
            x = dense_layers(x, config, w_init)
        return note_features(x)


def _as_vectors(observation: Nest, spec: EnvironmentSpec, config: NetworkConfig, all_keys: list[str]) -> jax.Array:
    if config.network:
        return _users_torso(config.network, observation, spec, all_keys)
    encoded = map_spaces(lambda space, value: _encode(space, value, config), spec.observation, observation)
    return jnp.concatenate(flatten(spec.observation, encoded), axis=-1)


@contextlib.contextmanager
def _products_in(kind: str) -> Iterator[None]:
    """Heads, normalisation and recurrent cores keep their precision."""
    with contextlib.ExitStack() as policies:
        if kind == "bfloat16":
            policies.enter_context(bfloat16_products())
            policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
            for layer in (hk.Linear, hk.Conv1D, hk.Conv2D, Convolution, Linear):
                policies.enter_context(hk.mixed_precision.push_policy(layer, policy))
        yield


def dense_layers(x: jax.Array, config: NetworkConfig, w_init: hk.initializers.Initializer = FAN_IN) -> jax.Array:
    """The config's hidden layers, each with its normalisation and activation."""
    # Random biases spread the first layer's kinks, which would otherwise all pass through the origin.
    for size in config.hidden_sizes:
        x = BatchRenorm()(x) if config.normalization == "renorm" else x
        bound = 1 / math.sqrt(x.shape[-1])
        b_init = hk.initializers.RandomUniform(-bound, bound) if w_init in (FAN_IN, UNIT_VARIANCE) else None
        x = Linear(size, w_init=w_init, b_init=b_init)(x)
        if config.normalization == "layer":
            x = hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)(x)
        elif config.normalization == "batch":
            x = _batch_norm(x)
        x = getattr(jax.nn, config.activation)(x)
    return BatchRenorm()(x) if config.normalization == "renorm" else x


def _batch_norm(x: jax.Array) -> jax.Array:
    return hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.99)(x, is_training())


def _users_torso(reference: str, observation: Nest, spec: EnvironmentSpec, all_keys: list[str]) -> jax.Array:
    named = resolve(reference)
    function: Any = from_module(named) if is_module(named) else named
    if not callable(function):
        raise TroupeError(f"network {reference} must be a function from observations to features.")
    with blaming(named, f"network {reference} fails on observations of shape {jax.tree.map(jnp.shape, observation)}"):
        if inspect.isclass(function):
            function = function()
        takes_mode = "is_training" in inspect.signature(function).parameters
        with refusing_untrained_modules(), _explaining_dicts(reference, observation, all_keys):
            features = function(observation, **({"is_training": is_training()} if takes_mode else {}))
    batch_size = len(flatten(spec.observation, observation)[0])
    shape = getattr(features, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != batch_size:
        found = type(features).__name__ if shape is None else f"shape {shape}"
        raise TroupeError(f"network {reference} returned {found}. Return features of shape [batch, features].")
    return features


@contextlib.contextmanager
def _explaining_dicts(reference: str, observation: Nest, all_keys: list[str]) -> Iterator[None]:
    """Adds what the torso was given to an error that a Dict observation may have caused."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if not isinstance(observation, dict):
            raise
        given = f"the key{'s' * (len(observation) > 1)} {', '.join(map(repr, observation))}"
        if (
            isinstance(error, KeyError)
            and error.args
            and error.args[0] in all_keys
            and error.args[0] not in observation
        ):
            key = repr(error.args[0])
            raise TroupeError(
                f"network {reference} reads {key} at {users_line(error)}, but is given only {given}. The same torso "
                "serves the policy, which gets the observation's --policy-keys (by default all but the privileged "
                "ones), and the critics, which get its --value-keys. Name the key there, or read it only "
                f"`if {key} in observation`."
            ) from None
        raise TroupeError(
            f"network {reference} fails at {users_line(error)}, with {type(error).__name__}: {error}\n"
            f"The observation is a Dict, so the network is given a dict with {given}. If it expects one array, have "
            f"it take a part, as in observation[{next(iter(observation))!r}], or join the parts with jnp.concatenate."
        ) from None


def _encode(space: Space, value: jax.Array, config: NetworkConfig) -> jax.Array:
    if not space.is_continuous:
        categories = space.categories.ravel()
        owner = np.repeat(np.arange(space.size), categories)
        category = np.concatenate([np.arange(count) for count in categories])
        return (value.reshape(len(value), -1)[:, owner] == category).astype(jnp.float32)
    if space.holds_codes:  # as they are, but a count that grows large must not swamp the rest
        value = value.astype(jnp.float32)
        value = jnp.minimum(value, _PLAIN_CODES) + jnp.log1p(jax.nn.relu(value - _PLAIN_CODES))
    elif value.dtype == jnp.uint8:
        value = value.astype(jnp.float32) / np.float32(np.clip(space.high.max(), 1, 255))
    if space.is_image and config.image_torso != "flatten":
        image = jnp.moveaxis(value, 1, -1) if space.channels_first else value
        image = image.reshape(*image.shape[:3], -1)
        value = resnet(image) if config.image_torso == "resnet" else nature(image)
    return value.reshape(len(value), -1)
