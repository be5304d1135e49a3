"""Distributions over actions, as plain pytrees so that they pass through jit, vmap and scan."""

import math
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp

from ..environments.specs.spaces import Nest


class _Categorical(distrax.Categorical):
    """The base class normalises its logits again in every method, which costs a small policy many kernels."""

    def __init__(self, logits: jax.Array) -> None:
        super().__init__(logits, dtype=jnp.int32)

    def _sample_n(self, key: jax.Array, n: int) -> jax.Array:
        return jax.random.categorical(key, self.logits, shape=(n, *self.logits.shape[:-1])).astype(jnp.int32)

    def entropy(self) -> jax.Array:
        probs = jnp.exp(self.logits)
        return -(probs * jnp.where(probs == 0, 0.0, self.logits)).sum(axis=-1)


class Categorical(NamedTuple):
    """Independent choices. `logits` is [..., choices, categories]; a Discrete space is one choice."""

    logits: jax.Array

    def elements(self) -> distrax.Distribution:
        """Returns a distrax distribution with one element for each choice."""
        return _Categorical(self.logits)


class Gaussian(NamedTuple):
    """A diagonal Gaussian; both fields are [..., dimensions]."""

    loc: jax.Array
    scale: jax.Array

    def elements(self) -> distrax.Distribution:
        """Returns a distrax distribution with one element for each dimension."""
        return distrax.Normal(self.loc, self.scale)


def gaussian_before_tanh(outputs: jax.Array) -> Gaussian:
    """Makes a Gaussian from a head's outputs, which hold the means and then the logarithms of the scales."""
    loc, log_scale = jnp.split(outputs, 2, axis=-1)
    return Gaussian(loc, jnp.exp(jnp.clip(log_scale, -10.0, 2.0)))


def squashed_sample(gaussian: Gaussian, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a reparameterised action in (-1, 1), and its log-density."""
    raw = gaussian.loc + gaussian.scale * jax.random.normal(key, gaussian.loc.shape)
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # log(1 - tanh²), without cancellation
    return jnp.tanh(raw), (gaussian.elements().log_prob(raw) - log_slope).sum(axis=-1)


class Choice(Categorical):
    """A single choice, whose actions have no trailing axis."""


def _is_part(node: Any) -> bool:
    return isinstance(node, Categorical | Gaussian)


class ActionDistribution(NamedTuple):
    """Independent parts in the shape of the action space. Every method keeps the batch axes."""

    parts: Nest

    def leaves(self) -> list[Categorical | Gaussian]:
        """Returns the parts, in order."""
        return jax.tree.leaves(self.parts, is_leaf=_is_part)

    def sample(self, key: jax.Array) -> Nest:
        """Draws a sample that carries no gradient."""
        parts = self.leaves()
        keys = [key] if len(parts) == 1 else list(jax.random.split(key, len(parts)))
        samples = [part.elements().sample(seed=key) for part, key in zip(parts, keys, strict=True)]
        return jax.lax.stop_gradient(self._as_action(samples))

    def mode(self) -> Nest:
        """Returns the likeliest action."""
        return self._as_action([part.elements().mode() for part in self.leaves()])

    def log_prob(self, action: Nest) -> jax.Array:
        """Returns the log-probability of whole actions."""
        pairs = zip(self.leaves(), jax.tree.leaves(action), strict=True)
        return _total(
            [part.elements().log_prob(value[..., None] if isinstance(part, Choice) else value) for part, value in pairs]
        )

    def entropy(self) -> jax.Array:
        """Returns the entropy, summed over the parts."""
        return _total([part.elements().entropy() for part in self.leaves()])

    def kl_divergence(self, other: "ActionDistribution") -> jax.Array:
        """Returns KL(self || other), summed over the parts."""
        pairs = zip(self.leaves(), other.leaves(), strict=True)
        return _total([own.elements().kl_divergence(theirs.elements()) for own, theirs in pairs])

    def _as_action(self, values: list[Any]) -> Nest:
        pairs = zip(self.leaves(), values, strict=True)
        leaves = [value[..., 0] if isinstance(part, Choice) else value for part, value in pairs]
        return jax.tree.unflatten(jax.tree.structure(self.parts, is_leaf=_is_part), leaves)


def _total(terms: list[Any]) -> jax.Array:
    return jnp.concatenate(terms, axis=-1).sum(axis=-1)
