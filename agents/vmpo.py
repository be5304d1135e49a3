"""V-MPO: fit the policy to its best actions, weighted by advantage, within a trust region (Song et al., 2020)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
import rlax

from ..configs.built_in.on_policy import VMPOConfig
from ..environments import EnvironmentSpec
from ..learners import Group, Loss, LossInputs, Objective, Prepared, Schedule
from ..learners.recipe import PrepareSteps
from ..networks import Statistics
from ..networks.actor_critic import VALUE_HEAD
from ..replay import Queue, Sequences, TableSpec, Trajectory
from .actor_critic import ActorCriticNetworks, actor_critic_parts, explained_variance, lambda_returns, popart_scale
from .addons.reward_scaling import scale_rewards, with_scaled_rewards
from .agent import Agent
from .return_range import return_scale
from .trust_region import initial_duals, trust_region_loss

__all__ = ["VMPOConfig", "make_vmpo", "prepare", "vmpo_loss"]

_SMALLEST_DUAL = 1e-8


def prepare(step: LossInputs[Trajectory], config: VMPOConfig, networks: ActorCriticNetworks) -> Prepared:
    """Runs both of V-MPO's steps: scales the rewards, and adds `policy`, `return` and `advantage` to the extras."""
    return PrepareSteps([scale_rewards, _add_targets])(step, config, networks)


def _add_targets(step: LossInputs[Trajectory], config: VMPOConfig, networks: ActorCriticNetworks) -> Prepared:
    """The policy is the target network's, and returns and advantages are in PopArt's units."""
    batch, params, network = step.batch, {}, step.params["network"]
    outputs = networks.unroll(network, batch, look_ahead=True)
    old = new = step.params["popart"]
    value, next_value = (old.mean + popart_scale(old) * each for each in (outputs.value, outputs.next_value))
    target = lambda_returns(batch, next_value, config.discount, config.gae_lambda)
    if config.normalize_values:  # PopArt (van Hasselt et al., 2016): rescale the head so that its values stay
        new = params["popart"] = old.update(target, step.axis_name, min_rate=0.01)
        head = network[VALUE_HEAD]
        rescaled = {"w": head["w"] * popart_scale(old), "b": head["b"] * popart_scale(old) + old.mean - new.mean}
        params["network"] = network | {VALUE_HEAD: jax.tree.map(lambda leaf: leaf / popart_scale(new), rescaled)}
    estimates = {
        "policy": networks.unroll(step.targets["network"], batch).policy,
        "return": (target - new.mean) / popart_scale(new),
        "advantage": (target - value) / popart_scale(new),
    }
    in_reward_units = {"value": value.mean(), "popart_mean": new.mean, "popart_std": new.std}
    metrics: dict[str, Any] = {name: return_scale(step) * each for name, each in in_reward_units.items()}
    metrics["explained_variance"] = explained_variance(value, target)
    return Prepared(batch._replace(extras=batch.extras | estimates), params, metrics)


def advantage_weights(
    step: LossInputs[Trajectory], config: VMPOConfig, restarting: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The temperature loss, and weights [B, T] that sum to 1 over the best steps of all devices."""
    extras, importance = step.batch.extras, jnp.ones_like(restarting)
    if config.importance_weights:
        importance = jnp.minimum(jnp.exp(extras["policy"].log_prob(step.batch.action) - extras["log_prob"]), 1.0)
    temperature_loss, weights, _ = rlax.vmpo_compute_weights_and_temperature_loss(
        # A masked step would count as 0 in rlax's maximum, and a small temperature would then erase every weight.
        advantages=extras["advantage"] - (best := _best(extras["advantage"], restarting, step.axis_name)),
        restarting_weights=restarting,
        importance_weights=importance,
        temperature_constraint=rlax.LagrangePenalty(step.params["duals"]["temperature"], config.temperature_bound),
        projection_operator=lambda temperature: temperature,  # projected after the update, or it would freeze
        top_k_fraction=config.top_fraction,
        axis_name=step.axis_name,
    )
    return temperature_loss + best, weights


def _best(advantage: jax.Array, restarting: jax.Array, axis_name: str | None) -> jax.Array:
    best = jnp.where(restarting > 0, advantage, -1e6).max()
    return jax.lax.pmax(best, axis_name) if axis_name else best


def vmpo_loss(step: LossInputs[Trajectory], config: VMPOConfig, networks: ActorCriticNetworks) -> Loss:
    """The weighted log-likelihood, the value's squared error, and the losses of the temperature and multipliers."""
    batch, duals = step.batch, step.params["duals"]
    outputs = networks.unroll(step.params["network"], batch)
    restarting = 1.0 - batch.first * float(config.mask_episode_starts)
    counted = restarting / jnp.maximum(step.mean(restarting), 1e-8)

    temperature_loss, weights = advantage_weights(step, config, restarting)
    weights /= jnp.maximum(step.mean(weights), 1e-12)
    log_prob = outputs.policy.log_prob(batch.action)
    misfit = -weights * log_prob
    if config.center_weights:  # the mean weight only imitates the target's samples, which the KL does without noise
        misfit += counted * (log_prob + batch.extras["policy"].kl_divergence(outputs.policy))
    policy_loss, entropy = misfit.mean(), outputs.policy.entropy().mean()
    value_loss = 0.5 * jnp.square(outputs.value - batch.extras["return"]).mean()
    metrics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "temperature_loss": temperature_loss,
        "temperature": duals["temperature"],
        "entropy": entropy,
        "entropy_share": outputs.policy.entropy_share(),
    }
    total = policy_loss + temperature_loss + config.value_cost * value_loss - config.entropy_cost * entropy
    return Loss(total, metrics) + trust_region_loss(batch.extras["policy"], outputs.policy, duals, config, counted)


def _duals(config: VMPOConfig, spec: EnvironmentSpec) -> Group:
    return Group(
        lambda _: initial_duals(spec, config),
        optimizer=optax.adam(config.dual_learning_rate),
        project=lambda duals: jax.tree.map(lambda dual: jnp.maximum(dual, _SMALLEST_DUAL), duals),
    )


def make_vmpo(config: VMPOConfig, spec: EnvironmentSpec) -> Agent:
    """V-MPO, for these settings and spaces."""
    networks, groups, policy = actor_critic_parts(config, spec, target=True)
    agent = Agent(
        config=config,
        networks=dataclasses.replace(networks, scaled_by=(*networks.scaled_by, "popart")),
        groups=groups | {"duals": _duals(config, spec), "popart": Group(lambda _: Statistics.start())},
        policy=policy,
        objectives={"vmpo": Objective(vmpo_loss, groups=["network", "duals"])},
        schedule=Schedule(config.batch_size, prepare=_add_targets, target_period=config.target_period),
        table=TableSpec(Sequences(config.sequence_length, config.sequence_length, config.reward_clip), Queue()),
    )
    return with_scaled_rewards(agent)
