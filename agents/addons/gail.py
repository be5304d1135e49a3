"""GAIL pays an agent for steps that a discriminator takes for an expert's (Ho and Ermon, 2016).

The reward is log D, where D is the discriminator's probability that a step is the expert's. It is never above 0, so
the agent gains little by exploiting a stale discriminator. A termination leads to an absorbing state with a reward of
its own, so ending an episode pays only as far as the expert does so too (Kostrikov et al., 2019).
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ...configs import setting
from ...configs.agent import NetworkConfig
from ...environments import EnvironmentSpec, Nest
from ...learners import Group, Loss, LossInputs, Objective, Prepared
from ...networks import Network, linear_head, torso
from ...networks.torsos import encode_action
from ..agent import Agent
from .expert import EXPERT, blur, with_expert

_EXPERT_ROWS = 128
_LONGEST_HORIZON = 200.0
_ENDING_RATE = 0.05  # at which the shares of steps that terminate follow each batch
_RARE = 0.01  # An absorbing state's share of all time counts as at least this.


@dataclass(frozen=True)
class GAILSettings:
    learning_rate: float = setting(4e-4, "The discriminator's peak learning rate.", above=0)
    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of its layers.", at_least=1, at_most=2**20)
    noise: float = setting(0.2, "Noise on the discriminator's inputs, in the expert's deviations.", at_least=0)


def gail(agent: Agent, settings: GAILSettings, spec: EnvironmentSpec) -> Agent:
    """Replaces the environment's rewards, and adds an objective that trains the discriminator."""
    agent = with_expert(agent, _EXPERT_ROWS, "gail")
    layers = NetworkConfig(hidden_sizes=settings.hidden_sizes, activation="tanh", image_torso=agent.config.image_torso)

    def discriminator(observation: Nest, action: jax.Array) -> jax.Array:
        return linear_head(torso(observation, spec, layers, action), 1)[:, 0]

    network = Network(discriminator, spec.blank_observation(1), encode_action(spec.action, spec.blank_action(1)))

    def pairs(batch: Any) -> tuple[Nest, Nest]:
        axes = batch.reward.ndim
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[axes:]), (batch.observation, batch.action))

    def logits_of(step: LossInputs[Any], seen: Nest, action: Nest) -> jax.Array:
        return network(step.params["gail_discriminator"], seen, encode_action(spec.action, action))

    def replace_rewards(step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
        batch, terminates = step.batch, step.batch.discount == 0
        latest = jnp.stack([step.mean(1.0 * terminates), step.mean(1.0 * (step.batches[EXPERT].discount == 0))])
        endings = (before := step.params["gail_endings"]) + _ENDING_RATE * (latest - before)
        # The absorbing state has no features, so its ideal logit follows from each side's share of time in it.
        horizon = 1 / jnp.maximum(1 - config.discount, 1 / _LONGEST_HORIZON)
        own, experts = horizon * endings / (1 + horizon * endings)
        absorbing = jnp.log((experts + _RARE) / (own + _RARE))
        logits = logits_of(step, *pairs(batch)).reshape(batch.reward.shape)
        reward = jax.nn.log_sigmoid(logits + jnp.log((1 - experts) / (1 - own)))
        reward += terminates * (horizon - 1) * jax.nn.log_sigmoid(absorbing)
        of_other_add_ons = batch.reward - step.raw_batch.reward
        metrics = {"gail/reward": reward.mean()}
        return Prepared(batch._replace(reward=reward + of_other_add_ons), {"gail_endings": endings}, metrics)

    def discriminator_loss(step: LossInputs[Any], config: Any, networks: Any) -> Loss:
        """The cross-entropy of telling the expert's steps, with the label 1, from the agent's."""
        experts = pairs(step.batches[EXPERT])

        def blurred_logits(batch: Any, key: jax.Array) -> jax.Array:
            shifts = blur(experts, batch.reward.size, settings.noise, key)
            return logits_of(step, *jax.tree.map(jnp.add, pairs(batch), shifts))

        own_logits, experts_logits = map(blurred_logits, (step.batch, step.batches[EXPERT]), jax.random.split(step.key))
        loss = (jax.nn.softplus(own_logits).mean() + jax.nn.softplus(-experts_logits).mean()) / 2
        return Loss(loss, {"accuracy": ((own_logits < 0).mean() + (experts_logits > 0).mean()) / 2})

    return agent.extend(
        groups={
            "gail_discriminator": Group(network.init, learning_rate=settings.learning_rate),
            "gail_endings": Group(lambda _: jnp.zeros(2)),
        },
        objectives={"gail": Objective(discriminator_loss, ["gail_discriminator"])},
        prepare=replace_rewards,
    )
