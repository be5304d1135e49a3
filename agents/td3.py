"""TD3: DDPG with twin critics, smoothed targets and a delayed policy (Fujimoto et al., 2018)."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp

from ..actors import Policy, PolicyInputs, random_at_first
from ..configs.built_in.off_policy import TD3Config
from ..environments import EnvironmentSpec
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Network, critics, deterministic_policy
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale

__all__ = ["TD3Config", "TD3Networks", "critic_loss", "make_td3", "policy_loss"]


@dataclass(frozen=True)
class TD3Networks:
    """What TD3's losses get as `networks`."""

    policy: Network[jax.Array]  # observation -> action [B, D]
    critics: Network[jax.Array]  # observation, action -> values [critics, B]


def smoothed(action: jax.Array, key: jax.Array, config: TD3Config) -> jax.Array:
    noise = config.smoothing_noise * jax.random.normal(key, action.shape)
    return jnp.clip(action + jnp.clip(noise, -config.smoothing_clip, config.smoothing_clip), -1.0, 1.0)


def critic_loss(step: LossInputs[Transition], config: TD3Config, networks: TD3Networks) -> Loss:
    """Regress every critic on the smallest target value."""
    batch = step.batch
    a_t = smoothed(networks.policy(step.targets["policy"], batch.next_observation), step.key, config)
    q_t = networks.critics(step.targets["critic"], batch.next_observation, a_t).min(axis=0)
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)
    td_error = (batch.reward + batch.discount * q_t)[None] - q_tm1
    chex.assert_shape(td_error, (config.critics, batch.size))
    loss = (step.weights * jnp.square(td_error).sum(axis=0)).mean()
    return Loss(loss, metrics={"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error).mean(axis=0))


def policy_loss(step: LossInputs[Transition], config: TD3Config, networks: TD3Networks) -> Loss:
    """Maximise the first critic."""
    observation = step.batch.observation
    action = networks.policy(step.params["policy"], observation)
    return Loss(-networks.critics(step.params["critic"], observation, action, first=1).mean())


def act(step: PolicyInputs, config: TD3Config, networks: TD3Networks) -> jax.Array:
    action = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return action
    noise = jax.random.normal(step.key, action.shape)
    return random_at_first(action + config.exploration_noise * noise, noise, step, config.random_steps)


def make_td3(config: TD3Config, spec: EnvironmentSpec) -> Agent:
    """Builds TD3 for these settings and spaces."""
    networks = TD3Networks(deterministic_policy(spec, config), critics(spec, config, count=config.critics))
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init, target=True),
            "critic": Group(networks.critics.init, target=True, learning_rate=config.critic_learning_rate),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={
            "critic": Objective(critic_loss, groups=["critic"]),
            "policy": Objective(policy_loss, groups=["policy"], every=config.policy_delay),
        },
        schedule=Schedule(
            config.batch_size,
            config.updates_per_call,
            target_period=config.policy_delay,
            target_rate=config.target_rate,
        ),
        table=TableSpec.off_policy(config),
    )
