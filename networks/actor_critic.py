"""The policy and value network of PPO, IMPALA and V-MPO."""

from typing import Any, NamedTuple

import haiku as hk
import jax
import numpy as np

from ..configs.agent import ActorCriticConfig
from ..environments.specs.spaces import Nest
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from .cores import Tower, initial_core_state
from .distributions import ActionDistribution
from .heads import distribution_head
from .network import Network
from .torsos import UNIT_VARIANCE
from .views import policy_view, value_view

VALUE_HEAD = "value_head"


class ActorCriticOutputs(NamedTuple):
    """What an actor-critic network returns. Every array starts with [B, T]."""

    policy: ActionDistribution
    value: jax.Array
    next_value: Any  # of the true next observation, without gradient; None unless that was given
    states: Any  # after each step


def _towers(spec: EnvironmentSpec, config: ActorCriticConfig) -> tuple[str, ...]:
    see_alike = not policy_view(spec, config).difference(value_view(spec, config), "", "")
    if config.share_torso and not see_alike:
        raise TroupeError(
            "share_torso needs a policy and a value that read the same keys, or the policy would depend on the "
            "value's. Leave it out, or name the same in --policy-keys and --value-keys."
        )
    shares = spec.has_images and see_alike if config.share_torso is None else config.share_torso
    return ("shared",) if shares else ("policy", "value")


def is_for_value(module: str) -> bool:
    """Whether the policy does without this module of the network."""
    return module.partition("/")[0] in ("value", VALUE_HEAD)


def initial_state(spec: EnvironmentSpec, config: ActorCriticConfig, *batch: int) -> dict[str, Any]:
    return {name: initial_core_state(config.core, config.core_size, *batch) for name in _towers(spec, config)}


def actor_critic(spec: EnvironmentSpec, config: ActorCriticConfig) -> Network:
    """Returns a network from `(observation, first, state, next_observation=None)`, [B, T], to `ActorCriticOutputs`."""
    names = _towers(spec, config)

    def unroll(observation: Nest, first: jax.Array, state: Any, next_observation: Nest = None) -> ActorCriticOutputs:
        towers = {name: Tower(spec, config, config.core, config.core_size, name, name == "value") for name in names}
        features, states = {}, {}
        for name, tower in towers.items():
            features[name], states[name] = tower(observation, first, state[name])
        policy = distribution_head(features[names[0]], observation, spec, config.initial_scale)
        value_head = hk.Linear(1, w_init=UNIT_VARIANCE, name=VALUE_HEAD)
        value, next_value = value_head(features[names[-1]])[..., 0], None
        if next_observation is not None:
            ahead = towers[names[-1]].look_ahead(next_observation, states[names[-1]])
            next_value = jax.lax.stop_gradient(value_head(ahead)[..., 0])
        return ActorCriticOutputs(policy, value, next_value, states)

    return Network(unroll, spec.blank_observation(1, 1), np.ones((1, 1), bool), initial_state(spec, config, 1))
