"""SAC for discrete actions: every expectation is a sum over the actions, not a sample (Christodoulou, 2019)."""

from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import rlax

from ..actors import Decision, PolicyInputs, mode_or_sample, random_choice_at_first
from ..configs.built_in.off_policy import SACConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Loss, LossInputs
from ..networks import ActionDistribution, Network, discrete_critics, mask_actions, stochastic_policy
from ..replay import Transition
from .return_range import return_scale

__all__ = ["DiscreteSACNetworks", "act", "critic_loss", "discrete_sac_networks", "policy_loss", "temperature_loss"]


@dataclass(frozen=True)
class DiscreteSACNetworks:
    """What SAC's losses get as `networks` when actions are discrete."""

    policy: Network[ActionDistribution]  # of an observation
    critics: Network[jax.Array]  # observation -> values [critics, B, A]
    spec: EnvironmentSpec


def soft_value(
    step: LossInputs[Transition], networks: DiscreteSACNetworks, critic: Any, observation: Nest
) -> jax.Array:
    """Returns the smallest critic's mean under the policy, plus α times the entropy, as [B]."""
    policy = networks.policy(step.params["policy"], observation)
    q = networks.critics(critic, observation).min(axis=0)
    expected = (jax.nn.softmax(policy.parts.logits[:, 0]) * q).sum(axis=-1)
    return expected + jnp.exp(step.params["log_temperature"]) * policy.entropy()


def critic_loss(step: LossInputs[Transition], config: SACConfig, networks: DiscreteSACNetworks) -> Loss:
    """Regress every critic on the soft value of the next state."""
    v_t = soft_value(step, networks, step.targets["critic"], step.batch.next_observation)
    return regress(step, networks.critics(step.params["critic"], step.batch.observation), step.batch.action, v_t)


def regress(step: LossInputs[Transition], values: jax.Array, choice: jax.Array, v_t: jax.Array) -> Loss:
    """Returns the squared TD error of each `choice` [B] among `values` [critics, B, choices]."""
    q_tm1 = jax.vmap(rlax.batched_index, (0, None))(values, choice)
    td_error = (step.batch.reward + step.batch.discount * v_t)[None] - q_tm1
    chex.assert_shape(td_error, (len(values), step.batch.size))
    loss = 0.5 * (step.weights * jnp.square(td_error).sum(axis=0)).mean()
    return Loss(loss, metrics={"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error).mean(axis=0))


def policy_loss(step: LossInputs[Transition], config: SACConfig, networks: DiscreteSACNetworks) -> Loss:
    """Maximise the soft value."""
    return Loss(-soft_value(step, networks, step.params["critic"], step.batch.observation).mean())


def temperature_loss(step: LossInputs[Transition], config: SACConfig, networks: DiscreteSACNetworks) -> Loss:
    """Tune α so that the entropy is a share of the most that each state's allowed actions can have."""
    observation, log_alpha = step.batch.observation, step.params["log_temperature"]
    policy = networks.policy(step.params["policy"], observation)
    entropy = policy.entropy().mean()
    uniform = mask_actions(jnp.zeros((step.batch.size, networks.spec.num_actions)), observation, networks.spec)
    surplus = entropy - config.target_entropy_share * jax.nn.logsumexp(uniform, axis=-1).mean()
    return Loss(
        log_alpha * surplus, {"alpha": jnp.exp(log_alpha), "entropy": entropy, "entropy_share": policy.entropy_share()}
    )


def act(step: PolicyInputs, config: SACConfig, networks: DiscreteSACNetworks) -> Nest | Decision:
    """Samples an action, or takes the likeliest when evaluating."""
    policy = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return mode_or_sample(policy, step)
    return random_choice_at_first(policy, step, config.random_steps)


def discrete_sac_networks(spec: EnvironmentSpec, config: SACConfig) -> DiscreteSACNetworks:
    """Returns a categorical policy and the critics. `make_sac` puts them together with this file's functions."""
    return DiscreteSACNetworks(
        stochastic_policy(spec, config), discrete_critics(spec, config, count=config.critics), spec
    )
