"""Describes what any agent learns from, in the environment's own units. `troupe diagnose` reads these metrics."""

import jax
import jax.numpy as jnp

from ..environments.specs.spaces import flatten
from ..environments.specs.spec import EnvironmentSpec
from ..replay.items import Item

_AT_A_BOUND = 0.99  # in half action ranges from the middle


def describe_items(spec: EnvironmentSpec, items: Item) -> dict[str, jax.Array]:
    """Returns the largest reward's size, and the share of bounded continuous actions that lie at a bound."""
    parts = zip(flatten(spec.action, spec.action), flatten(spec.action, items.action), strict=True)
    bounded = [action.ravel() for space, action in parts if space.is_continuous and space.is_bounded]
    metrics = {"largest_reward": jnp.abs(items.reward).max()}
    if bounded:
        metrics["action_bound_share"] = (jnp.abs(jnp.concatenate(bounded)) >= _AT_A_BOUND).mean()
    return metrics
