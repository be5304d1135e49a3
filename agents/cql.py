"""CQL: SAC on a dataset, with critics that push down the values of actions outside it (Kumar et al., 2020)."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import rlax

from ..configs.built_in.offline import CQLConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Loss, LossInputs
from ..networks import squashed_sample
from ..replay import Transition
from .agent import Agent
from .discrete_sac import DiscreteSACNetworks, regress
from .return_range import return_scale
from .sac import SACNetworks, make_sac

__all__ = ["CQLConfig", "critic_loss", "discrete_critic_loss", "make_cql"]


def critic_loss(step: LossInputs[Transition], config: CQLConfig, networks: SACNetworks) -> Loss:
    """The squared TD error, plus the gap between a soft maximum over all actions and the logged action's value.

    The soft maximum is estimated by importance sampling, from uniform actions and from the policy's.
    """
    batch, count = step.batch, config.action_samples
    next_key, policy_key, uniform_key = jax.random.split(step.key, 3)
    a_t, _ = squashed_sample(networks.policy(step.params["policy"], batch.next_observation), next_key)
    q_t = networks.critics(step.targets["critic"], batch.next_observation, a_t).min(axis=0)

    policy = networks.policy(step.params["policy"], batch.observation)
    own, own_log_density = jax.vmap(squashed_sample, (None, 0))(policy, jax.random.split(policy_key, count))
    uniform = jax.random.uniform(uniform_key, own.shape, minval=-1.0)
    uniform_log_density = jnp.full_like(own_log_density, -own.shape[-1] * math.log(2))
    actions = jnp.concatenate([batch.action[None], own, uniform])

    def repeated(leaf: jax.Array) -> Nest:
        return jnp.concatenate([leaf] * len(actions))

    observations = jax.tree.map(repeated, batch.observation)
    q = networks.critics(step.params["critic"], observations, actions.reshape(-1, own.shape[-1]))
    q_tm1, q_others = jnp.split(q.reshape(config.critics, len(actions), batch.size), [1], axis=1)
    weighted = q_others / config.softness - jnp.concatenate([own_log_density, uniform_log_density])
    gap = config.softness * jax.nn.logsumexp(weighted, axis=1, b=1 / (2 * count)) - q_tm1[:, 0]

    td_error = (batch.reward + batch.discount * q_t)[None] - q_tm1[:, 0]
    loss = (step.weights * (0.5 * jnp.square(td_error) + config.conservatism * gap).sum(axis=0)).mean()
    metrics = {"q": return_scale(step) * q_tm1.mean(), "gap": return_scale(step) * gap.mean()}
    return Loss(loss, metrics, priorities=jnp.abs(td_error).mean(axis=0))


def discrete_critic_loss(step: LossInputs[Transition], config: CQLConfig, networks: DiscreteSACNetworks) -> Loss:
    """The same for discrete actions, where the soft maximum and the next value are exact sums."""
    batch = step.batch
    probs_t = jax.nn.softmax(networks.policy(step.params["policy"], batch.next_observation).parts.logits[:, 0])
    v_t = (probs_t * networks.critics(step.targets["critic"], batch.next_observation).min(axis=0)).sum(axis=-1)
    q = networks.critics(step.params["critic"], batch.observation)
    q_tm1 = jax.vmap(rlax.batched_index, (0, None))(q, batch.action)
    gap = config.softness * jax.nn.logsumexp(q / config.softness, axis=-1) - q_tm1
    penalty = config.conservatism * (step.weights * gap.sum(axis=0)).mean()
    return regress(step, q, batch.action, v_t) + Loss(penalty, {"gap": return_scale(step) * gap.mean()})


def make_cql(config: CQLConfig, spec: EnvironmentSpec) -> Agent:
    """Builds SAC, and replaces its critics' loss."""
    sac = make_sac(config, spec)
    critic = dataclasses.replace(
        sac.objectives["critic"], loss=discrete_critic_loss if spec.is_discrete else critic_loss
    )
    return dataclasses.replace(sac, objectives={**sac.objectives, "critic": critic})
