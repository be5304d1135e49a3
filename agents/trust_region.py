"""What MPO and V-MPO share: a temperature, and multipliers that hold the policy near its target."""

from typing import Any

import jax
import jax.numpy as jnp

from ..configs.agent import TrustRegionConfig
from ..environments import EnvironmentSpec
from ..environments.specs.spaces import flatten
from ..learners import Loss
from ..networks import ActionDistribution, Gaussian

__all__ = ["TrustRegionConfig", "initial_duals", "trust_region_loss"]


def initial_duals(spec: EnvironmentSpec, config: TrustRegionConfig) -> dict[str, jax.Array]:
    """Returns ones for `temperature` and the multipliers: `kl` for choices, `kl_mean` and `kl_scale` for Gaussians."""
    spaces = flatten(spec.action, spec.action)
    sizes = {"kl": 1} if any(not space.is_continuous for space in spaces) else {}
    if dimensions := sum(space.size for space in spaces if space.is_continuous):
        sizes |= dict.fromkeys(("kl_mean", "kl_scale"), dimensions if config.per_dimension else 1)
    return {"temperature": jnp.ones(()), **{name: jnp.ones(size) for name, size in sizes.items()}}


def trust_region_loss(
    old: ActionDistribution,
    new: ActionDistribution,
    duals: dict[str, jax.Array],
    config: TrustRegionConfig,
    weights: jax.Array | float = 1.0,
) -> Loss:
    """For each bound ε with multiplier α: α KL for the policy, and α (ε - KL) for α. States count by `weights`."""
    loss, stop = Loss(0.0), jax.lax.stop_gradient
    for name, kls in _kls(old, new, config).items():
        kl = (jnp.asarray(weights)[..., None] * kls).mean(axis=tuple(range(kls.ndim - 1)))
        multiplier, bound = duals[name], getattr(config, f"{name}_bound")
        value = (stop(multiplier) * kl + multiplier * (bound - stop(kl))).sum()
        loss += Loss(value, {name: kl.mean(), f"{name}_multiplier": multiplier.mean()})
    return loss


def _kls(old: ActionDistribution, new: ActionDistribution, config: TrustRegionConfig) -> dict[str, jax.Array]:
    """Returns KL(old || new) under each bound, as [..., multipliers]."""
    terms: dict[str, list[Any]] = {}
    for before, after in zip(old.leaves(), new.leaves(), strict=True):
        moved = {"kl": after}
        if isinstance(before, Gaussian) and isinstance(after, Gaussian):
            moved = {"kl_mean": Gaussian(after.loc, before.scale), "kl_scale": Gaussian(before.loc, after.scale)}
        for name, part in moved.items():
            terms.setdefault(name, []).append(before.kl_divergence(part))
    kls = {name: jnp.concatenate(parts, axis=-1) for name, parts in terms.items()}
    return {
        name: kl if config.per_dimension and name != "kl" else kl.sum(-1, keepdims=True) for name, kl in kls.items()
    }
