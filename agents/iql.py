"""IQL: learn the value of a dataset's best actions without ever asking about others (Kostrikov et al., 2022)."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp

from ..actors import Decision, Policy, PolicyInputs, mode_or_sample
from ..configs.built_in.offline import IQLConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import ActionDistribution, Gaussian, Network, critics, linear_head, stochastic_policy, torso
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale

__all__ = ["IQLConfig", "IQLNetworks", "critic_loss", "make_iql", "policy_loss", "value_loss"]


@dataclass(frozen=True)
class IQLNetworks:
    """What IQL's losses get as `networks`."""

    policy: Network[ActionDistribution]  # of an observation
    critics: Network[jax.Array]  # observation, action -> values [critics, B]
    value: Network[jax.Array]  # observation -> values [B]


def advantage_of(step: LossInputs[Transition], networks: IQLNetworks) -> jax.Array:
    batch = step.batch
    q = networks.critics(step.targets["critic"], batch.observation, batch.action).min(axis=0)
    return q - networks.value(step.params["value"], batch.observation)


def value_loss(step: LossInputs[Transition], config: IQLConfig, networks: IQLNetworks) -> Loss:
    """Expectile regression: an action that beats the state's value pulls harder than one that falls short."""
    advantage = advantage_of(step, networks)
    pull = jnp.where(advantage > 0, config.expectile, 1 - config.expectile)
    return Loss(
        (step.weights * pull * jnp.square(advantage)).mean(), {"advantage": return_scale(step) * advantage.mean()}
    )


def policy_loss(step: LossInputs[Transition], config: IQLConfig, networks: IQLNetworks) -> Loss:
    """The log-likelihood of the dataset's actions, weighted by their advantage."""
    weights = jnp.minimum(jnp.exp(advantage_of(step, networks) / config.temperature), config.max_weight)
    log_prob = networks.policy(step.params["policy"], step.batch.observation).log_prob(step.batch.action)
    return Loss(-(step.weights * weights * log_prob).mean(), {"weight": weights.mean()})


def critic_loss(step: LossInputs[Transition], config: IQLConfig, networks: IQLNetworks) -> Loss:
    """Regress every critic on the next state's value."""
    batch = step.batch
    v_t = networks.value(step.params["value"], batch.next_observation)
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)
    td_error = (batch.reward + batch.discount * v_t)[None] - q_tm1
    chex.assert_shape(td_error, (config.critics, batch.size))
    loss = (step.weights * jnp.square(td_error).sum(axis=0)).mean()
    return Loss(loss, {"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error).mean(axis=0))


def act(step: PolicyInputs, config: IQLConfig, networks: IQLNetworks) -> Nest | Decision:
    """Clips a sample as the environment would, since the policy later imitates the stored action."""
    policy = networks.policy(step.params["policy"], step.observation)
    if step.evaluating or not isinstance(policy.parts, Gaussian):
        return mode_or_sample(policy, step)
    return jnp.clip(policy.sample(step.key), -1.0, 1.0)


def make_iql(config: IQLConfig, spec: EnvironmentSpec) -> Agent:
    """Builds IQL for these settings and spaces."""

    def value(observation: Nest) -> jax.Array:
        return linear_head(torso(observation, spec, config, for_value=True), 1)[:, 0]

    networks = IQLNetworks(
        stochastic_policy(spec, config),
        critics(spec, config, count=config.critics),
        Network(value, spec.blank_observation(1)),
    )
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init),
            "critic": Group(networks.critics.init, target=True),
            "value": Group(networks.value.init),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={
            "value": Objective(value_loss, groups=["value"]),
            "policy": Objective(policy_loss, groups=["policy"]),
            "critic": Objective(critic_loss, groups=["critic"]),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=config.target_rate),
        table=TableSpec.off_policy(config),
    )
