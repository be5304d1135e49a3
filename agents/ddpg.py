"""DDPG: a deterministic policy that climbs the gradient of a learned critic (Lillicrap et al., 2016)."""

import functools
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import rlax

from ..actors import Decision, Policy, PolicyInputs, random_at_first
from ..configs.built_in.off_policy import DDPGConfig
from ..environments import EnvironmentSpec
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Network, critics, deterministic_policy
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale

__all__ = ["DDPGConfig", "DDPGNetworks", "critic_loss", "make_ddpg", "policy_loss"]


@dataclass(frozen=True)
class DDPGNetworks:
    """What DDPG's losses get as `networks`."""

    policy: Network[jax.Array]  # observation -> action [B, D]
    critics: Network[jax.Array]  # observation, action -> values [1, B]


def critic_loss(step: LossInputs[Transition], config: DDPGConfig, networks: DDPGNetworks) -> Loss:
    """Regress the critic on the value of the target policy's next action."""
    batch = step.batch
    a_t = networks.policy(step.targets["policy"], batch.next_observation)
    q_t = networks.critics(step.targets["critic"], batch.next_observation, a_t)[0]
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)[0]
    td_error = batch.reward + batch.discount * q_t - q_tm1
    chex.assert_shape(td_error, (batch.size,))
    return Loss(
        (step.weights * jnp.square(td_error)).mean(),
        {"q": return_scale(step) * q_tm1.mean()},
        priorities=jnp.abs(td_error),
    )


def policy_loss(step: LossInputs[Transition], config: DDPGConfig, networks: DDPGNetworks) -> Loss:
    """Move each action along dQ/da. The loss's value is half that gradient's squared norm, not -Q."""
    observation = step.batch.observation
    a_t = networks.policy(step.params["policy"], observation)
    q, dqda = jax.value_and_grad(lambda action: networks.critics(step.params["critic"], observation, action).sum())(a_t)
    losses = jax.vmap(functools.partial(rlax.dpg_loss, dqda_clipping=config.dqda_clipping))(a_t=a_t, dqda_t=dqda)
    return Loss(losses.sum(axis=-1).mean(), {"q": return_scale(step) * q / step.batch.size})


def act(step: PolicyInputs, config: DDPGConfig, networks: DDPGNetworks) -> Decision:
    action = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return Decision(action, state=step.state)
    draw = jax.random.normal(step.key, action.shape)
    noise, is_correlated = config.exploration_noise * draw, config.exploration == "ou"
    if is_correlated:
        noise += (1 - config.ou_damping) * step.state
    return Decision(
        random_at_first(action + noise, draw, step, config.random_steps), state=noise if is_correlated else ()
    )


def make_ddpg(config: DDPGConfig, spec: EnvironmentSpec) -> Agent:
    """Builds DDPG for these settings and spaces."""
    networks = DDPGNetworks(deterministic_policy(spec, config), critics(spec, config))
    no_noise = np.zeros(spec.action_size, np.float32) if config.exploration == "ou" else ()
    return Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init, target=True),
            "critic": Group(networks.critics.init, target=True, learning_rate=config.critic_learning_rate),
        },
        policy=Policy(act, groups=["policy"], initial_state=no_noise),
        objectives={"critic": Objective(critic_loss, ["critic"]), "policy": Objective(policy_loss, ["policy"])},
        schedule=Schedule(
            config.batch_size,
            config.updates_per_call,
            target_period=config.target_period,
            target_rate=config.target_rate,
        ),
        table=TableSpec.off_policy(config),
    )
