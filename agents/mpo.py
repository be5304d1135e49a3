"""MPO: reweight actions by a critic, and fit the policy to them within a trust region (Abdolmaleki et al., 2018)."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
import rlax

from ..actors import Decision, Policy, PolicyInputs, mode_or_sample, random_at_first, random_choice_at_first
from ..configs.built_in.off_policy import MPOConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import ActionDistribution, Gaussian, Network, critics, discrete_critics, stochastic_policy
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale
from .trust_region import initial_duals, trust_region_loss

__all__ = ["MPOConfig", "MPONetworks", "critic_loss", "make_mpo", "policy_loss"]

# A dual is the softplus of its parameter. An exponential can grow faster than the policy's Adam adapts, and wreck it.
_LOWEST_RAW_DUAL = math.log(1e-4)  # from further down, it would take too long to come back


@dataclass(frozen=True)
class MPONetworks:
    """What MPO's losses get as `networks`."""

    policy: Network[ActionDistribution]  # of an observation
    critics: Network[jax.Array]  # observation, action -> values [1, B]; if discrete, observation -> values [1, B, A]
    is_discrete: bool


class Candidates(NamedTuple):
    """Actions that stand for a policy: all of them if it is discrete, or else a sample. Each field is [N, B, ...]."""

    action: jax.Array
    log_share: jax.Array
    q: jax.Array


def target_candidates(step: LossInputs[Transition], networks: MPONetworks, observation: Nest, count: int) -> Candidates:
    policy = networks.policy(step.targets["policy"], observation)
    critic = functools.partial(networks.critics, step.targets["critic"], observation)
    if networks.is_discrete:
        q = critic()[0].T
        action = jnp.indices(q.shape)[0]
        return Candidates(action, jax.vmap(policy.log_prob)(action), q)
    loc, scale = policy.parts
    action = loc + scale * jax.random.normal(step.key, (count, *loc.shape))
    q = jax.vmap(critic)(jnp.clip(action, -1.0, 1.0))[:, 0]
    return Candidates(action, jnp.full(q.shape, -math.log(count)), q)


def critic_loss(step: LossInputs[Transition], config: MPOConfig, networks: MPONetworks) -> Loss:
    """Evaluate the target policy."""
    batch, critic = step.batch, functools.partial(networks.critics, step.params["critic"], step.batch.observation)
    following = target_candidates(step, networks, batch.next_observation, config.value_samples)
    v_t = (jnp.exp(following.log_share) * following.q).sum(axis=0)
    q_tm1 = rlax.batched_index(critic()[0], batch.action) if networks.is_discrete else critic(batch.action)[0]
    td_error = batch.reward + batch.discount * v_t - q_tm1
    chex.assert_shape(td_error, (batch.size,))
    return Loss(
        (step.weights * jnp.square(td_error)).mean(),
        {"q": return_scale(step) * q_tm1.mean()},
        priorities=jnp.abs(td_error),
    )


def policy_loss(step: LossInputs[Transition], config: MPOConfig, networks: MPONetworks) -> Loss:
    """Weigh actions by exp(Q / η), tune η to a KL bound, and raise the weighted likelihood near the target policy."""
    observation, duals = step.batch.observation, jax.tree.map(jax.nn.softplus, step.params["raw_duals"])
    action, log_share, q = target_candidates(step, networks, observation, config.action_samples)
    if not networks.is_discrete:  # Q is flat beyond the bounds, so nothing else would keep the Gaussian near them
        excess = jnp.square(action - jnp.clip(action, -1.0, 1.0)).sum(axis=-1)
        log_share = jax.nn.log_softmax(-config.excess_cost * excess, axis=0)
    temperature, best = duals["temperature"], q.max(axis=0)
    logits = log_share + (q - best) / temperature  # less the best, or float32 would lose η's gradient
    temperature_loss = best.mean() + temperature * (config.temperature_bound + jax.nn.logsumexp(logits, axis=0).mean())
    weights = jax.lax.stop_gradient(jax.nn.softmax(logits, axis=0))

    old, new = (networks.policy(each["policy"], observation) for each in (step.targets, step.params))
    log_likelihood = sum(jax.vmap(part.log_prob)(action) for part in _fitted_apart(old, new))
    fit = -(weights * log_likelihood).sum(axis=0).mean()
    metrics = {"temperature": temperature, "entropy": new.entropy().mean(), "entropy_share": new.entropy_share()}
    return Loss(fit + temperature_loss, metrics) + trust_region_loss(old, new, duals, config)


def _fitted_apart(old: ActionDistribution, new: ActionDistribution) -> list[ActionDistribution]:
    """A Gaussian's scale is fitted around the old mean, so that it widens while the mean has far to go."""
    if not isinstance(new.parts, Gaussian):
        return [new]
    moved = (Gaussian(new.parts.loc, old.parts.scale), Gaussian(old.parts.loc, new.parts.scale))
    return [ActionDistribution(part) for part in moved]


def act(step: PolicyInputs, config: MPOConfig, networks: MPONetworks) -> Nest | Decision:
    policy = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return mode_or_sample(policy, step)
    if networks.is_discrete:
        return random_choice_at_first(policy, step, config.random_steps)
    loc, scale = policy.parts
    noise = jax.random.normal(step.key, loc.shape)
    return random_at_first(loc + scale * noise, noise, step, config.random_steps)


def make_mpo(config: MPOConfig, spec: EnvironmentSpec) -> Agent:
    """Builds MPO for these settings and spaces."""
    critic = (discrete_critics if spec.is_discrete else critics)(spec, config)
    networks = MPONetworks(stochastic_policy(spec, config, config.initial_scale), critic, spec.is_discrete)
    return Agent(
        config=config,
        networks=networks,
        groups={
            # The trust region compares the policy with its target, so both must run in the same mode.
            "policy": Group(networks.policy.init, target=True, inference_only=True),
            "critic": Group(networks.critics.init, target=True, learning_rate=config.critic_learning_rate),
            "raw_duals": Group(
                lambda _: jax.tree.map(lambda dual: jnp.log(jnp.expm1(dual)), initial_duals(spec, config)),
                optimizer=optax.adam(config.dual_learning_rate),
                project=lambda raw: jax.tree.map(lambda dual: jnp.maximum(dual, _LOWEST_RAW_DUAL), raw),
            ),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={
            "critic": Objective(critic_loss, groups=["critic"]),
            "policy": Objective(policy_loss, groups=["policy", "raw_duals"]),
        },
        schedule=Schedule(
            config.batch_size,
            config.updates_per_call,
            target_period=config.target_period,
            target_rate=config.target_rate,
        ),
        table=TableSpec.off_policy(config),
    )
