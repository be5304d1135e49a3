"""PPO: several epochs on each fresh batch, with the policy's change clipped (Schulman et al., 2017)."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import rlax

from ..configs.built_in.on_policy import PPOConfig
from ..environments import EnvironmentSpec
from ..learners import Loss, LossInputs, Objective, Prepared, Schedule
from ..learners.recipe import PrepareSteps
from ..networks.statistics import has_statistics, mean_and_variance, statistics_in
from ..replay import Queue, Sequences, TableSpec, Trajectory
from ..runtime.fixed_loops import can_end_early
from .actor_critic import (
    ActorCriticNetworks,
    act,
    actor_critic_parts,
    as_single_steps,
    explained_variance,
    lambda_returns,
    next_values,
)
from .addons.normalization import STATISTICS
from .addons.reward_scaling import scale_rewards, with_scaled_rewards
from .agent import Agent
from .return_range import return_scale

__all__ = ["PPOConfig", "make_ppo", "ppo_loss", "prepare"]


def prepare(step: LossInputs[Trajectory], config: PPOConfig, networks: ActorCriticNetworks) -> Prepared:
    """Runs both of PPO's steps: scales the rewards, and adds `value`, `advantage` and `return` to the extras."""
    return PrepareSteps([scale_rewards, _add_advantages])(step, config, networks)


def _add_advantages(step: LossInputs[Trajectory], config: PPOConfig, networks: ActorCriticNetworks) -> Prepared:
    batch = step.batch
    has_moving_parts = bool(statistics_in(step.params.get(STATISTICS)))
    if "value" in batch.extras and _keeps_values(config, networks, has_moving_parts) and can_end_early():
        value, log_prob = batch.extras["value"], batch.extras["log_prob"]
        next_value = next_values(networks.network, step.params["network"], batch, value, batch.state)
    else:
        outputs = networks.unroll(step.params["network"], batch, look_ahead=True)
        value, next_value, log_prob = outputs.value, outputs.next_value, outputs.policy.log_prob(batch.action)
    target = lambda_returns(batch, next_value, config.discount, config.gae_lambda)
    estimates = {"value": value, "advantage": target - value, "return": target}
    if config.normalize_observations:  # the first batch was played without statistics, yet its ratio starts at 1 too
        estimates["log_prob"] = jnp.where(step.learner_steps == 0, log_prob, batch.extras["log_prob"])
    batch = batch._replace(extras=batch.extras | estimates)
    metrics = {"explained_variance": explained_variance(value, target)}
    if config.core != "none":
        return Prepared(batch, metrics=metrics)
    raw_batch = step.raw_batch and as_single_steps(step.raw_batch, 1)
    return Prepared(as_single_steps(batch, 1), metrics=metrics, raw_batch=raw_batch)


def _keeps_values(config: PPOConfig, networks: ActorCriticNetworks, has_moving_parts: bool) -> bool:
    """Whether the values from acting are those that the learner would find. Some parts' statistics may move."""
    # A run that has an epsilon began before uint8 images were told apart here, so its stored steps hold no values.
    is_standardized = config.normalize_observations and (has_moving_parts or config.observation_epsilon)
    has_same_inputs = config.core == "none" and not is_standardized
    return config.reuse_values and has_same_inputs and not config.policy_lag and networks.has_one_mode


def ppo_loss(step: LossInputs[Trajectory], config: PPOConfig, networks: ActorCriticNetworks) -> Loss:
    """The clipped surrogate, the value's squared error, and the entropy bonus."""
    batch, old = step.batch, step.batch.extras
    outputs = networks.unroll(step.params["network"], batch)

    advantage = old["advantage"]
    if config.normalize_advantages and (advantage.size > 1 or step.axis_name):
        mean, variance = mean_and_variance(advantage.ravel(), step.axis_name)
        # Once every action does equally well, only the critic's error is left, which must stay as small as it is.
        advantage = (advantage - mean) / (jnp.maximum(jnp.sqrt(variance), config.min_advantage_std) + 1e-8)
    log_ratio = outputs.policy.log_prob(batch.action) - old["log_prob"]
    ratio = jnp.exp(log_ratio)
    chex.assert_equal_shape([ratio, advantage, outputs.value, batch.reward])
    clip_range = config.clip_range * (1 - step.progress if config.decay_clip_range else 1.0)
    policy_loss = rlax.clipped_surrogate_pg_loss(
        prob_ratios_t=ratio.ravel(), adv_t=advantage.ravel(), epsilon=clip_range
    )

    value_errors = jnp.square(outputs.value - old["return"])
    if (limit := config.value_clip_range) is not None:
        clipped = old["value"] + jnp.clip(outputs.value - old["value"], -limit, limit)
        value_errors = jnp.maximum(value_errors, jnp.square(clipped - old["return"]))
    value_loss, entropy = value_errors.mean(), outputs.policy.entropy().mean()

    metrics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "entropy_share": outputs.policy.entropy_share(),
        "value": return_scale(step) * outputs.value.mean(),
        "kl": (ratio - 1 - log_ratio).mean(),
        "ratio_clipped_share": (jnp.abs(ratio - 1) > clip_range).mean(),
    }
    entropy_cost: jax.Array | float = config.entropy_cost
    if config.final_entropy_cost is not None:
        entropy_cost += step.progress * (config.final_entropy_cost - entropy_cost)
    return Loss(policy_loss + config.value_cost * value_loss - entropy_cost * entropy, metrics)


def make_ppo(config: PPOConfig, spec: EnvironmentSpec) -> Agent:
    """PPO, for these settings and spaces."""
    networks, groups, policy = actor_critic_parts(config, spec)
    if spec.has_images and _keeps_values(config, networks, has_statistics(spec, config.per_pixel_statistics)):
        policy = dataclasses.replace(policy, act=functools.partial(act, keep_value=True))
    limits = {} if config.max_kl is None else {"kl": config.max_kl}
    agent = Agent(
        config=config,
        networks=networks,
        groups=groups,
        policy=policy,
        objectives={"ppo": Objective(ppo_loss, groups=["network"], limits=limits, target_kl=config.target_kl)},
        schedule=Schedule(
            config.num_envs, epochs=config.epochs, minibatches=config.minibatches, prepare=_add_advantages
        ),
        table=TableSpec(
            Sequences(config.sequence_length, config.sequence_length, config.reward_clip), Queue(on_policy=True)
        ),
    )
    return with_scaled_rewards(agent)
