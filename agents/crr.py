"""CRR: clone only those actions of a dataset that a critic finds better than the policy's (Wang et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp

from ..actors import Policy, PolicyInputs, mode_or_sample
from ..configs.built_in.offline import CRRConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import ActionDistribution, Network, critics, stochastic_policy
from ..replay import TableSpec, Transition, Transitions
from .agent import Agent
from .return_range import return_scale

__all__ = ["CRRConfig", "CRRNetworks", "critic_loss", "make_crr", "policy_loss"]


@dataclass(frozen=True)
class CRRNetworks:
    """What CRR's losses get as `networks`."""

    policy: Network[ActionDistribution]  # of an observation
    critics: Network[jax.Array]  # observation, action -> values [1, B]


def state_value(
    critic: Any, policy: ActionDistribution, observation: Nest, key: jax.Array, config: CRRConfig, networks: CRRNetworks
) -> jax.Array:
    """Returns the critic's mean over actions drawn from the policy, as [B]."""
    actions = jax.vmap(policy.sample)(jax.random.split(key, config.action_samples))
    if jnp.issubdtype(actions.dtype, jnp.floating):
        actions = jnp.clip(actions, -1.0, 1.0)
    return jax.vmap(lambda action: networks.critics(critic, observation, action)[0])(actions).mean(axis=0)


def critic_loss(step: LossInputs[Transition], config: CRRConfig, networks: CRRNetworks) -> Loss:
    """Evaluate the target policy."""
    batch = step.batch
    policy_t = networks.policy(step.targets["policy"], batch.next_observation)
    v_t = state_value(step.targets["critic"], policy_t, batch.next_observation, step.key, config, networks)
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)[0]
    td_error = batch.reward + batch.discount * v_t - q_tm1
    chex.assert_shape(td_error, (batch.size,))
    return Loss(jnp.square(td_error).mean(), {"q": return_scale(step) * q_tm1.mean()})


def policy_loss(step: LossInputs[Transition], config: CRRConfig, networks: CRRNetworks) -> Loss:
    """The log-likelihood of the dataset's actions, weighted by their advantage."""
    batch, critic = step.batch, step.params["critic"]
    policy = networks.policy(step.params["policy"], batch.observation)
    q = networks.critics(critic, batch.observation, batch.action)[0]
    advantage = q - state_value(critic, policy, batch.observation, step.key, config, networks)
    if config.weighting == "binary":
        weights = (advantage > 0).astype(jnp.float32)
    else:
        weights = jnp.minimum(jnp.exp(advantage / config.temperature), config.max_weight)
    return Loss(-(jax.lax.stop_gradient(weights) * policy.log_prob(batch.action)).mean(), {"weight": weights.mean()})


def act(step: PolicyInputs, config: CRRConfig, networks: CRRNetworks) -> Nest:
    return mode_or_sample(networks.policy(step.params["policy"], step.observation), step)


def make_crr(config: CRRConfig, spec: EnvironmentSpec) -> Agent:
    """Builds CRR for these settings and spaces."""
    networks = CRRNetworks(stochastic_policy(spec, config), critics(spec, config))
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init, target=True),
            "critic": Group(networks.critics.init, target=True),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={"critic": Objective(critic_loss, ["critic"]), "policy": Objective(policy_loss, ["policy"])},
        schedule=Schedule(config.batch_size, config.updates_per_call, target_period=config.target_period),
        table=TableSpec.offline(config, Transitions(discount=config.discount)),
    )
