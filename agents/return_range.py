"""Keep returns within a categorical critic's atoms, by scaling rewards down once they outgrow them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..actors import PolicyInputs
from ..learners import Group, LossInputs, Prepared
from ..networks import Statistics
from ..replay import Transition
from .addons.reward_scaling import scale_of
from .addons.reward_size import REWARD_SIZE
from .agent import Agent

__all__ = ["return_scale", "with_return_scale"]

_SCALE = "return_scale"
_FILL = 0.9  # of the range; a distribution needs room above its mean


def with_return_scale(
    agent: Agent, low: float, high: float, next_value: Callable[[LossInputs[Transition]], jax.Array]
) -> Agent:
    """Divides the rewards that `agent`'s losses see by `return_scale`, so that returns stay from `low` to `high`.

    `next_value(step)` is the mean that the target network gives each next observation, [B].
    The scale starts at 1, and never falls.
    """

    def prepare(step: LossInputs[Transition], config: Any, networks: Any) -> Prepared:
        batch, targets_scale = step.batch, step.targets[_SCALE]
        target = batch.reward + batch.discount * targets_scale * next_value(step)
        # At the state worth most, V ≤ r + d V. Without this bound, the critic's own errors could feed the scale.
        limit = batch.reward / jnp.maximum(1 - batch.discount, 1e-6)
        above = jnp.minimum(target, limit).max() / high if high > 0 else 0.0
        below = jnp.maximum(target, limit).min() / low if low < 0 else 0.0
        scale = jnp.maximum(step.params[_SCALE], jnp.maximum(above, below) / _FILL)
        scale = jax.lax.pmax(scale, step.axis_name) if step.axis_name else scale
        # The target network keeps the scale that it was copied at, and the discount converts its values.
        scaled = batch._replace(reward=batch.reward / scale, discount=batch.discount * (targets_scale / scale))
        return Prepared(scaled, {_SCALE: scale}, {_SCALE: scale})

    scale = Group(lambda _: jnp.ones(()), target=True, optional=True)
    return agent.extend(groups={_SCALE: scale}, prepare=prepare)


def return_scale(step: LossInputs[Any] | PolicyInputs) -> jax.Array | float:
    """Returns the factor from the rewards and values that a loss sees to the environment's units of reward."""
    scale = step.params.get(_SCALE, 1.0)
    if REWARD_SIZE in step.params:
        return scale * step.params[REWARD_SIZE].scale
    returns = step.params.get("returns")
    return scale * scale_of(returns) if isinstance(returns, Statistics) else scale


def project_onto_atoms(returns: jax.Array, probs: jax.Array, atoms: jax.Array) -> jax.Array:
    """Shares each return's probability between the two atoms around it. rlax's compares every pair of atoms."""
    place = (jnp.clip(returns, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    below, rows = jnp.minimum(place.astype(jnp.int32), len(atoms) - 2), jnp.arange(len(probs))[:, None]
    above = probs * (place - below)
    return jnp.zeros_like(probs).at[rows, below].add(probs - above).at[rows, below + 1].add(above)
