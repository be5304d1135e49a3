"""SAC: maximise return plus entropy, with a temperature tuned to a target entropy (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import optax

from ..actors import Policy, PolicyInputs, random_at_first
from ..configs import EntropyConfig
from ..configs.built_in.sac import SACConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Gaussian, Network, critics, linear_head, torso
from ..replay import TableSpec, Transition
from . import discrete_sac
from .agent import Agent

__all__ = [
    "SACConfig",
    "SACNetworks",
    "act",
    "critic_loss",
    "make_sac",
    "policy_loss",
    "sac_networks",
    "squashed_sample",
    "temperature_loss",
]


@dataclass(frozen=True)
class SACNetworks:
    """What SAC's losses get as `networks`."""

    policy: Network  # observation -> Gaussian, before tanh
    critics: Network  # observation, action -> values [critics, B]


def squashed_sample(gaussian: Gaussian, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A reparameterised action in (-1, 1), and its log-density."""
    raw = gaussian.loc + gaussian.scale * jax.random.normal(key, gaussian.loc.shape)
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # log(1 - tanh²), without cancellation
    return jnp.tanh(raw), (gaussian.elements().log_prob(raw) - log_slope).sum(axis=-1)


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
    return Loss(loss, metrics={"q": q_tm1.mean()}, priorities=jnp.abs(td_error).mean(axis=0))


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
    return Loss(step.params["log_temperature"] * surplus, {"alpha": jnp.exp(step.params["log_temperature"])})


def act(step: PolicyInputs, config: EntropyConfig, networks: SACNetworks) -> jax.Array:
    """A squashed sample, or when evaluating the squashed mean."""
    loc, scale = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return jnp.tanh(loc)
    noise = jax.random.normal(step.key, loc.shape)
    return random_at_first(jnp.tanh(loc + scale * noise), noise, step, config.random_steps)


def sac_networks(spec: EnvironmentSpec, config: EntropyConfig) -> SACNetworks:
    """A Gaussian whose scale depends on the state, and the critics."""

    def policy(observation: Nest) -> Gaussian:
        loc, log_scale = jnp.split(linear_head(torso(observation, spec, config), 2 * spec.action_size), 2, axis=-1)
        return Gaussian(loc, jnp.exp(jnp.clip(log_scale, -10.0, 2.0)))

    return SACNetworks(Network(policy, spec.blank_observation(1)), critics(spec, config, count=config.critics))


def make_sac(config: SACConfig, spec: EnvironmentSpec) -> Agent:
    """SAC, for these settings and spaces."""
    is_discrete = spec.is_discrete
    networks = discrete_sac.discrete_sac_networks(spec, config) if is_discrete else sac_networks(spec, config)
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init),
            "critic": Group(networks.critics.init, target=True, learning_rate=config.critic_learning_rate),
            "log_temperature": Group(
                lambda _: jnp.log(config.initial_temperature), optimizer=optax.adam(config.temperature_learning_rate)
            ),
        },
        policy=Policy(discrete_sac.act if is_discrete else act, groups=["policy"]),
        objectives={
            "critic": Objective(discrete_sac.critic_loss if is_discrete else critic_loss, ["critic"]),
            "policy": Objective(discrete_sac.policy_loss if is_discrete else policy_loss, ["policy"]),
            "temperature": Objective(
                discrete_sac.temperature_loss if is_discrete else temperature_loss, ["log_temperature"]
            ),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=config.target_rate),
        table=TableSpec.off_policy(config),
    )
