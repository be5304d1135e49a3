"""Distributions over actions, as plain pytrees so that they pass through jit, vmap and scan."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from ..environments.specs.spaces import Nest
from ..runtime.imports import deferred

if TYPE_CHECKING:
    import distrax
else:  # It takes as long to import as JAX does, so the few formulas that every run needs are written out here.
    distrax = deferred("distrax")

FORBIDDEN = -1e9  # It is finite, because zero times infinity is NaN.
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    """Independent choices. `logits` is [..., choices, categories]; a Discrete space is one choice."""

    logits: jax.Array

    def elements(self) -> distrax.Distribution:
        """Returns a distrax distribution with one element for each choice."""
        return distrax.Categorical(self.logits, dtype=jnp.int32)

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jax.nn.log_softmax(self.logits)).astype(jnp.int32)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def log_prob(self, value: jax.Array) -> jax.Array:
        is_chosen = jnp.asarray(value)[..., None] == jnp.arange(self.logits.shape[-1])
        log_prob = jnp.where(is_chosen, jax.nn.log_softmax(self.logits), 0.0).sum(axis=-1)
        return jnp.where((value < 0) | (value >= self.logits.shape[-1]), -jnp.inf, log_prob)

    def entropy(self) -> jax.Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -_expected(log_probs, log_probs)

    def kl_divergence(self, other: Any) -> jax.Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return _expected(log_probs - jax.nn.log_softmax(other.logits), log_probs)


def _expected(values: jax.Array, log_probs: jax.Array) -> jax.Array:
    """Returns the mean over the categories. One that cannot be drawn adds nothing, even if its value is infinite."""
    probs = jnp.exp(log_probs)
    return (probs * jnp.where(probs == 0, 0.0, values)).sum(axis=-1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian; both fields are [..., dimensions]."""

    loc: jax.Array
    scale: jax.Array

    def elements(self) -> distrax.Distribution:
        """Returns a distrax distribution with one element for each dimension."""
        return distrax.Normal(self.loc, self.scale)

    def sample(self, key: jax.Array) -> jax.Array:
        return self.scale * jax.random.normal(key, self._shape()) + self.loc

    def mode(self) -> jax.Array:
        return jnp.broadcast_to(self.loc, self._shape())

    def log_prob(self, value: jax.Array) -> jax.Array:
        return -0.5 * jnp.square((value - self.loc) / self.scale) - (_HALF_LOG_TWO_PI + jnp.log(self.scale))

    def entropy(self) -> jax.Array:
        return jnp.broadcast_to(0.5 + (_HALF_LOG_TWO_PI + jnp.log(self.scale)), self._shape())

    def kl_divergence(self, other: Any) -> jax.Array:
        shift, log_ratio = self.loc / other.scale - other.loc / other.scale, jnp.log(self.scale) - jnp.log(other.scale)
        return 0.5 * jnp.square(shift) + 0.5 * jnp.expm1(2 * log_ratio) - log_ratio

    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(jnp.shape(self.loc), jnp.shape(self.scale))


def gaussian_before_tanh(outputs: jax.Array) -> Gaussian:
    """Makes a Gaussian from a head's outputs, which hold the means and then the logarithms of the scales."""
    loc, log_scale = jnp.split(outputs, 2, axis=-1)
    return Gaussian(loc, jnp.exp(jnp.clip(log_scale, -10.0, 2.0)))


def squashed_sample(gaussian: Gaussian, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a reparameterised action in (-1, 1), and its log-density."""
    raw = gaussian.sample(key)
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # log(1 - tanh²), without cancellation
    return jnp.tanh(raw), (gaussian.log_prob(raw) - log_slope).sum(axis=-1)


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
        samples = [part.sample(key) for part, key in zip(parts, keys, strict=True)]
        return jax.lax.stop_gradient(self._as_action(samples))

    def mode(self) -> Nest:
        """Returns the likeliest action."""
        return self._as_action([part.mode() for part in self.leaves()])

    def log_prob(self, action: Nest) -> jax.Array:
        """Returns the log-probability of whole actions."""
        pairs = zip(self.leaves(), jax.tree.leaves(action), strict=True)
        return _total([part.log_prob(value[..., None] if isinstance(part, Choice) else value) for part, value in pairs])

    def entropy(self) -> jax.Array:
        """Returns the entropy, summed over the parts."""
        return _total([part.entropy() for part in self.leaves()])

    def entropy_share(self) -> jax.Array:
        """Returns the entropy as a share of a uniform policy's, from 0 to 1, as a mean over the batch and the parts.

        For a Gaussian, that is the width of a uniform distribution of the same entropy, as a share of the range.
        """

        def share(part: Categorical | Gaussian) -> jax.Array:
            if isinstance(part, Gaussian):
                return jnp.minimum(jnp.exp(part.entropy().mean()) / 2, 1.0)
            most = jnp.log(jnp.maximum((part.logits > FORBIDDEN).sum(axis=-1), 1)).mean()
            return jnp.where(most > 0, jnp.minimum(part.entropy().mean() / most, 1.0), 1.0)

        return jax.lax.stop_gradient(jnp.array(list(map(share, self.leaves()))).mean())

    def kl_divergence(self, other: ActionDistribution) -> jax.Array:
        """Returns KL(self || other), summed over the parts."""
        pairs = zip(self.leaves(), other.leaves(), strict=True)
        return _total([own.kl_divergence(theirs) for own, theirs in pairs])

    def _as_action(self, values: list[Any]) -> Nest:
        pairs = zip(self.leaves(), values, strict=True)
        leaves = [value[..., 0] if isinstance(part, Choice) else value for part, value in pairs]
        return jax.tree.unflatten(jax.tree.structure(self.parts, is_leaf=_is_part), leaves)


def _total(terms: list[Any]) -> jax.Array:
    return jnp.concatenate(terms, axis=-1).sum(axis=-1)
