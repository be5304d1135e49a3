"""SAC: maximise return plus entropy, with a temperature tuned to a target entropy (Haarnoja et al., 2018)."""

import sys
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from ..actors import Policy, PolicyInputs, random_at_first
from ..configs import EntropyConfig
from ..configs.built_in.off_policy import SACConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Gaussian, Network, critics, gaussian_before_tanh, linear_head, squashed_sample, torso
from ..replay import TableSpec, Transition
from . import discrete_sac, mixed_sac
from .agent import Agent
from .return_range import return_scale

__all__ = [
    "SACConfig",
    "SACNetworks",
    "act",
    "critic_loss",
    "make_sac",
    "policy_loss",
    "sac_networks",
    "squashed_sample",
    "temperature_group",
    "temperature_loss",
]


@dataclass(frozen=True)
class SACNetworks:
    """What SAC's losses get as `networks`."""

    policy: Network[Gaussian]  # of an observation, before tanh
    critics: Network[jax.Array]  # observation, action -> values [critics, B]


def critic_loss(step: LossInputs[Transition], config: SACConfig, networks: SACNetworks) -> Loss:
    """Regress every critic on the soft value of the next state."""
    batch = step.batch
    a_t, log_prob_t = squashed_sample(networks.policy(step.params["policy"], batch.next_observation), step.key)
    q_t = networks.critics(step.targets["critic"], batch.next_observation, a_t).min(axis=0)
    v_t = q_t - jnp.exp(step.params["log_temperature"]) * log_prob_t
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)
    td_error = (batch.reward + batch.discount * v_t)[None] - q_tm1
    chex.assert_shape(td_error, (config.critics, batch.size))
    loss = 0.5 * (step.weights * jnp.square(td_error).sum(axis=0)).mean()
    return Loss(loss, metrics={"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error).mean(axis=0))


def policy_loss(step: LossInputs[Transition], config: EntropyConfig, networks: SACNetworks) -> Loss:
    """Maximise the smallest critic plus the entropy."""
    observation = step.batch.observation
    action, log_prob = squashed_sample(networks.policy(step.params["policy"], observation), step.key)
    q = networks.critics(step.params["critic"], observation, action).min(axis=0)
    return Loss((jnp.exp(step.params["log_temperature"]) * log_prob - q).mean(), {"entropy": -log_prob.mean()})


def temperature_loss(step: LossInputs[Transition], config: EntropyConfig, networks: SACNetworks) -> Loss:
    """Raise α while the entropy is below its target, and lower it while above."""
    action, log_prob = squashed_sample(networks.policy(step.params["policy"], step.batch.observation), step.key)
    surplus = -log_prob.mean() - config.target_entropy * action.shape[-1]
    share = jnp.minimum(jnp.exp(-log_prob.mean() / action.shape[-1]) / 2, 1.0)  # as `entropy_share` defines it
    metrics = {"alpha": jnp.exp(step.params["log_temperature"]), "entropy_share": share}
    return Loss(step.params["log_temperature"] * surplus, metrics)


def act(step: PolicyInputs, config: EntropyConfig, networks: SACNetworks) -> jax.Array:
    """Squashes a sample, or the mean when evaluating."""
    loc, scale = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return jnp.tanh(loc)
    noise = jax.random.normal(step.key, loc.shape)
    return random_at_first(jnp.tanh(loc + scale * noise), noise, step, config.random_steps)


def sac_networks(spec: EnvironmentSpec, config: EntropyConfig) -> SACNetworks:
    """Returns a Gaussian policy whose scale depends on the state, and the critics."""

    def policy(observation: Nest) -> Gaussian:
        return gaussian_before_tanh(linear_head(torso(observation, spec, config), 2 * spec.action_size))

    return SACNetworks(Network(policy, spec.blank_observation(1)), critics(spec, config, count=config.critics))


def temperature_group(config: EntropyConfig, shape: tuple[int, ...] = ()) -> Group:
    """Returns the group for log α, which has an optimiser of its own."""
    optimizer = optax.adam(config.temperature_learning_rate)
    return Group(lambda _: jnp.full(shape, jnp.log(config.initial_temperature)), optimizer=optimizer)


def make_sac(config: SACConfig, spec: EnvironmentSpec) -> Agent:
    """Builds SAC for these settings and spaces."""
    networks: Any
    temperatures: tuple[int, ...]
    if spec.is_bounded_box:
        kind, networks, temperatures = sys.modules[__name__], sac_networks(spec, config), ()
    elif spec.is_discrete:
        kind, networks, temperatures = discrete_sac, discrete_sac.discrete_sac_networks(spec, config), ()
    else:
        kind, networks, temperatures = mixed_sac, mixed_sac.mixed_sac_networks(spec, config), (2,)
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init),
            "critic": Group(networks.critics.init, target=True, learning_rate=config.critic_learning_rate),
            "log_temperature": temperature_group(config, temperatures),
        },
        policy=Policy(kind.act, groups=["policy"]),
        objectives={
            "critic": Objective(kind.critic_loss, ["critic"]),
            "policy": Objective(kind.policy_loss, ["policy"]),
            "temperature": Objective(kind.temperature_loss, ["log_temperature"]),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=config.target_rate),
        table=TableSpec.off_policy(config),
    )
