"""Haiku torsos, heads, recurrent cores, action distributions and running statistics."""

from ..runtime.imports import deferring

with deferring("haiku.experimental.flax"):  # Haiku would import all of Flax, wherever that is installed.
    import haiku  # noqa: F401

from .actor_critic import ActorCriticOutputs, actor_critic
from .cores import Tower, Transformer, initial_core_state
from .distributions import ActionDistribution, Categorical, Gaussian, gaussian_before_tanh, squashed_sample
from .heads import (
    critics,
    deterministic_policy,
    discrete_critics,
    distribution_head,
    dueling_head,
    linear_head,
    mask_actions,
    stochastic_policy,
)
from .libraries.modules import from_module
from .linear import noisy_layers
from .network import Network, for_inference
from .statistics import Statistics
from .torsos import dense_layers, torso

__all__ = [
    "ActionDistribution",
    "ActorCriticOutputs",
    "Categorical",
    "Gaussian",
    "Network",
    "Statistics",
    "Tower",
    "Transformer",
    "actor_critic",
    "critics",
    "dense_layers",
    "deterministic_policy",
    "discrete_critics",
    "distribution_head",
    "dueling_head",
    "for_inference",
    "from_module",
    "gaussian_before_tanh",
    "initial_core_state",
    "linear_head",
    "mask_actions",
    "noisy_layers",
    "squashed_sample",
    "stochastic_policy",
    "torso",
]
