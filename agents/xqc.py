"""XQC: SAC with batch norm, weights of unit length and categorical critics (Palenicek et al., 2025).

Together these keep the critics' loss well conditioned, so that they learn much from each step of the environment.
"""

import functools
from dataclasses import dataclass
from typing import Any

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from ..actors import Policy
from ..configs.built_in.off_policy import XQCConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Gaussian, Network, gaussian_before_tanh, linear_head, squashed_sample, torso
from ..networks.linear import Linear
from ..networks.network import for_training
from ..networks.precision import marking_products
from ..networks.renormalization import BatchRenorm
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import project_onto_atoms, return_scale, with_return_scale
from .sac import act, temperature_group, temperature_loss
from .simba import onto_the_sphere, policy_loss, spherical_linear

__all__ = ["XQCConfig", "XQCNetworks", "critic_loss", "make_xqc"]

_MOMENTUM = 0.9  # of the running statistics, which must keep up with weights that learn fast


@dataclass(frozen=True)
class XQCNetworks:
    """What XQC's losses get as `networks`."""

    policy: Network[Gaussian]  # of an observation, before tanh
    critics: Network[jax.Array]  # observation, action, rows=all -> logits [critics, rows, atoms]
    atoms: jax.Array


def critic_loss(step: LossInputs[Transition], config: XQCConfig, networks: XQCNetworks) -> Loss:
    """Cross-entropy to the soft return of the target critic with the smallest mean.

    Both steps go through the critics, and through their targets, as one batch. So all share their statistics.
    """
    batch, atoms = step.batch, networks.atoms
    a_t, log_prob_t = squashed_sample(networks.policy(step.params["policy"], batch.next_observation), step.key)
    both = jax.tree.map(
        lambda *pair: jnp.concatenate(pair), (batch.observation, batch.action), (batch.next_observation, a_t)
    )
    targets = for_training(step.targets["critic"], step.key)
    probs_t = jax.nn.softmax(networks.critics(targets, *both, rows=slice(batch.size, None)))
    probs_t = probs_t[(probs_t @ atoms).argmin(axis=0), jnp.arange(batch.size)]
    soft_atoms = atoms - jnp.exp(step.params["log_temperature"]) * log_prob_t[:, None]
    target = project_onto_atoms(batch.reward[:, None] + batch.discount[:, None] * soft_atoms, probs_t, atoms)

    logits_tm1 = networks.critics(step.params["critic"], *both, rows=slice(batch.size))
    losses = -(jax.lax.stop_gradient(target) * jax.nn.log_softmax(logits_tm1)).sum(axis=-1)
    chex.assert_shape(losses, (config.critics, batch.size))
    q = return_scale(step) * (jax.nn.softmax(logits_tm1) @ atoms).mean()
    return Loss((step.weights * losses.sum(axis=0)).mean(), {"q": q}, priorities=losses.mean(axis=0))


def _layers(x: jax.Array, sizes: tuple[int, ...], config: XQCConfig) -> jax.Array:
    """Batch norm takes the inputs, and comes before each activation. A layer's bias would then have no effect."""
    x = BatchRenorm(_MOMENTUM)(x)
    for depth, size in enumerate(sizes):
        with marking_products(config.products == "auto" and depth > 0):
            x = spherical_linear(x, size)
        x = getattr(jax.nn, config.activation)(BatchRenorm(_MOMENTUM)(x))
    return x


def xqc_networks(spec: EnvironmentSpec, config: XQCConfig) -> XQCNetworks:
    def features(sizes: tuple[int, ...], observation: Nest, action: jax.Array | None = None) -> jax.Array:
        return torso(observation, spec, config, action, layers=functools.partial(_layers, sizes=sizes, config=config))

    def policy(observation: Nest) -> Gaussian:
        return gaussian_before_tanh(linear_head(features(config.policy_sizes, observation), 2 * spec.action_size))

    def critics(observation: Nest, action: jax.Array, rows: Any = slice(None)) -> jax.Array:
        each = (features(config.hidden_sizes, observation, action)[rows] for _ in range(config.critics))
        return jnp.stack([Linear(config.atoms, hk.initializers.Constant(0.0))(x) for x in each])

    observation = spec.blank_observation(1)
    atoms = config.max_value * jnp.linspace(-1.0, 1.0, config.atoms)
    return XQCNetworks(Network(policy, observation), Network(critics, observation, spec.blank_action(1)), atoms)


def make_xqc(config: XQCConfig, spec: EnvironmentSpec) -> Agent:
    """Builds XQC for these settings and spaces."""
    networks = xqc_networks(spec, config)
    agent = Agent(
        config=config,
        networks=networks,
        groups={
            "policy": Group(networks.policy.init, project=onto_the_sphere),
            "critic": Group(
                networks.critics.init, target=True, learning_rate=config.critic_learning_rate, project=onto_the_sphere
            ),
            "log_temperature": temperature_group(config),
        },
        policy=Policy(act, groups=["policy"]),
        objectives={
            "critic": Objective(critic_loss, ["critic"]),
            "policy": Objective(policy_loss, ["policy"], every=config.policy_delay),
            "temperature": Objective(temperature_loss, ["log_temperature"], every=config.policy_delay),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=config.target_rate),
        table=TableSpec.off_policy(config),
    )

    def next_value(step: LossInputs[Transition]) -> jax.Array:
        """This only sets the range of the atoms, so an eighth of the batch will do."""
        count = max(step.batch.size // 8, 1)
        observation = jax.tree.map(lambda leaf: leaf[:count], step.batch.next_observation)
        action = jnp.tanh(networks.policy(step.params["policy"], observation).loc)
        values = jax.nn.softmax(networks.critics(step.targets["critic"], observation, action)) @ networks.atoms
        return jnp.pad(values.mean(axis=0), (0, step.batch.size - count))

    return with_return_scale(agent, -config.max_value, config.max_value, next_value)
