"""D4PG: DDPG with a critic that learns the distribution of n-step returns (Barth-Maron et al., 2018)."""

import functools
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import rlax

from ..actors import Policy, PolicyInputs, random_at_first
from ..configs.built_in.off_policy import D4PGConfig
from ..environments import EnvironmentSpec
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Network, critics, deterministic_policy
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale, with_return_scale

__all__ = ["D4PGConfig", "D4PGNetworks", "critic_loss", "make_d4pg", "policy_loss"]


@dataclass(frozen=True)
class D4PGNetworks:
    """What D4PG's losses get as `networks`."""

    policy: Network[jax.Array]  # observation -> action [B, D]
    critics: Network[jax.Array]  # observation, action -> logits [1, B, atoms]
    atoms: jax.Array


def critic_loss(step: LossInputs[Transition], config: D4PGConfig, networks: D4PGNetworks) -> Loss:
    """Cross-entropy to the target's distribution, shifted by the reward and projected back on the atoms."""
    batch, atoms = step.batch, networks.atoms
    logits_t = _next_logits(step, networks)
    logits_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)[0]
    losses = jax.vmap(functools.partial(rlax.categorical_td_learning, v_atoms_tm1=atoms, v_atoms_t=atoms))(
        v_logits_tm1=logits_tm1, r_t=batch.reward, discount_t=batch.discount, v_logits_t=logits_t
    )
    chex.assert_shape(losses, (batch.size,))
    q = return_scale(step) * (jax.nn.softmax(logits_tm1) @ atoms).mean()
    return Loss((step.weights * losses).mean(), {"q": q}, priorities=losses)


def _next_logits(step: LossInputs[Transition], networks: D4PGNetworks) -> jax.Array:
    a_t = networks.policy(step.targets["policy"], step.batch.next_observation)
    return networks.critics(step.targets["critic"], step.batch.next_observation, a_t)[0]


def policy_loss(step: LossInputs[Transition], config: D4PGConfig, networks: D4PGNetworks) -> Loss:
    """Maximise the mean of the critic's distribution."""
    observation = step.batch.observation
    logits = networks.critics(step.params["critic"], observation, networks.policy(step.params["policy"], observation))
    return Loss(-(jax.nn.softmax(logits) @ networks.atoms).mean())


def act(step: PolicyInputs, config: D4PGConfig, networks: D4PGNetworks) -> jax.Array:
    action = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return action
    noise = jax.random.normal(step.key, action.shape)
    return random_at_first(action + config.exploration_noise * noise, noise, step, config.random_steps)


def make_d4pg(config: D4PGConfig, spec: EnvironmentSpec) -> Agent:
    """Builds D4PG for these settings and spaces."""
    # Evenly spaced in the signed square root, so that one range serves small and large returns.
    low, high = (jnp.sign(bound) * abs(bound) ** 0.5 for bound in (config.min_value, config.max_value))
    roots = jnp.linspace(low, high, config.atoms)
    networks = D4PGNetworks(
        deterministic_policy(spec, config), critics(spec, config, atoms=config.atoms), roots * jnp.abs(roots)
    )
    agent = Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init, target=True),
            "critic": Group(networks.critics.init, target=True, learning_rate=config.critic_learning_rate),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={"critic": Objective(critic_loss, ["critic"]), "policy": Objective(policy_loss, ["policy"])},
        schedule=Schedule(
            config.batch_size,
            config.updates_per_call,
            target_period=config.target_period,
            target_rate=config.target_rate,
        ),
        table=TableSpec.off_policy(config),
    )

    def next_value(step: LossInputs[Transition]) -> jax.Array:
        return jax.nn.softmax(_next_logits(step, networks)) @ networks.atoms

    return with_return_scale(agent, config.min_value, config.max_value, next_value)
