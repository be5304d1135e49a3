"""IMPALA: an actor-critic that corrects for stale actors with V-trace (Espeholt et al., 2018)."""

import functools

import chex
import jax
import jax.numpy as jnp
import rlax

from ..configs.built_in.on_policy import IMPALAConfig
from ..environments import EnvironmentSpec
from ..learners import Loss, LossInputs, Objective, Schedule
from ..replay import Queue, Sequences, TableSpec, Trajectory
from .actor_critic import ActorCriticNetworks, actor_critic_parts, explained_variance
from .addons.reward_scaling import with_scaled_rewards
from .agent import Agent
from .return_range import return_scale

__all__ = ["IMPALAConfig", "impala_loss", "make_impala"]


def impala_loss(step: LossInputs[Trajectory], config: IMPALAConfig, networks: ActorCriticNetworks) -> Loss:
    """The policy gradient and the value's squared error under V-trace, and the entropy bonus."""
    batch = step.batch
    outputs = networks.unroll(step.params["network"], batch, look_ahead=True)
    log_prob = outputs.policy.log_prob(batch.action)
    rho = jnp.exp(log_prob - batch.extras["log_prob"])
    discount, trace = config.discount * batch.discount, config.vtrace_lambda * ~batch.last

    vtrace = functools.partial(rlax.vtrace, clip_rho_threshold=config.max_importance_weight, stop_target_gradients=True)
    errors = jax.vmap(vtrace)(
        v_tm1=outputs.value, v_t=outputs.next_value, r_t=batch.reward, discount_t=discount, rho_tm1=rho, lambda_=trace
    )
    # rlax's own advantage would bootstrap from the next episode at a time limit.
    next_target = outputs.next_value + trace * jnp.pad(errors[:, 1:], ((0, 0), (0, 1)))
    advantage = batch.reward + discount * next_target - outputs.value
    if config.center_advantages:  # under truncated weights, an offset pushes the policy away from its actors'
        advantage -= step.mean(advantage)
    advantage *= jnp.minimum(rho, config.max_importance_weight)
    chex.assert_equal_shape([errors, advantage, log_prob, batch.reward])

    policy_loss = -(jax.lax.stop_gradient(advantage) * log_prob).mean()
    value_loss, entropy = 0.5 * jnp.square(errors).mean(), outputs.policy.entropy().mean()
    metrics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "entropy_share": outputs.policy.entropy_share(),
        "value": return_scale(step) * outputs.value.mean(),
        "explained_variance": explained_variance(outputs.value, outputs.value + errors),
        "importance_weight": rho.mean(),
    }
    return Loss(policy_loss + config.value_cost * value_loss - config.entropy_cost * entropy, metrics)


def make_impala(config: IMPALAConfig, spec: EnvironmentSpec) -> Agent:
    """IMPALA, for these settings and spaces."""
    networks, groups, policy = actor_critic_parts(config, spec)
    sequences = Sequences(config.sequence_length, config.sequence_period or config.sequence_length, config.reward_clip)
    agent = Agent(
        config=config,
        networks=networks,
        groups=groups,
        policy=policy,
        objectives={"impala": Objective(impala_loss, groups=["network"])},
        schedule=Schedule(config.batch_size),
        table=TableSpec(sequences, Queue()),
    )
    return with_scaled_rewards(agent)
