"""CrossQ: SAC with no target network, kept stable by batch renormalisation (Bhatt et al., 2024)."""

import chex
import jax
import jax.numpy as jnp

from ..actors import Policy
from ..configs.built_in.off_policy import CrossQConfig
from ..environments import EnvironmentSpec
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale
from .sac import SACNetworks, act, policy_loss, sac_networks, squashed_sample, temperature_group, temperature_loss

__all__ = ["CrossQConfig", "critic_loss", "make_crossq"]


def critic_loss(step: LossInputs[Transition], config: CrossQConfig, networks: SACNetworks) -> Loss:
    """This is SAC's loss, but both steps go through the critics as one batch, and so share their statistics."""
    batch = step.batch
    a_t, log_prob_t = squashed_sample(networks.policy(step.params["policy"], batch.next_observation), step.key)
    both = jax.tree.map(
        lambda *pair: jnp.concatenate(pair), (batch.observation, batch.action), (batch.next_observation, a_t)
    )
    q_tm1, q_t = jnp.split(networks.critics(step.params["critic"], *both), 2, axis=1)
    v_t = jax.lax.stop_gradient(q_t).min(axis=0) - jnp.exp(step.params["log_temperature"]) * log_prob_t
    td_error = (batch.reward + batch.discount * v_t)[None] - q_tm1
    chex.assert_shape(td_error, (config.critics, batch.size))
    loss = 0.5 * (step.weights * jnp.square(td_error).sum(axis=0)).mean()
    return Loss(loss, metrics={"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error).mean(axis=0))


def make_crossq(config: CrossQConfig, spec: EnvironmentSpec) -> Agent:
    """Builds CrossQ for these settings and spaces."""
    networks = sac_networks(spec, config)
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init),
            "critic": Group(networks.critics.init, learning_rate=config.critic_learning_rate),
            "log_temperature": temperature_group(config),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={
            "critic": Objective(critic_loss, groups=["critic"]),
            "policy": Objective(policy_loss, groups=["policy"], every=config.policy_delay),
            "temperature": Objective(temperature_loss, groups=["log_temperature"], every=config.policy_delay),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call),
        table=TableSpec.off_policy(config),
    )
