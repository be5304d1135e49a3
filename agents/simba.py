"""SimbaV2: SAC whose features and weights stay on the unit sphere, with categorical critics (Lee et al., 2025)."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from ..actors import Policy
from ..configs.built_in.off_policy import SimbaConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Gaussian, Network, torso
from ..networks.linear import Linear
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import project_onto_atoms, return_scale, with_return_scale
from .sac import act, squashed_sample, temperature_group, temperature_loss

__all__ = ["SimbaConfig", "SimbaNetworks", "critic_loss", "make_simba", "policy_loss"]

_SHIFT = 3.0  # one more input, so that the sphere keeps an observation's size as well as its direction
_EXPANSION = 4
_ON_THE_SPHERE = "spherical"


@dataclass(frozen=True)
class SimbaNetworks:
    """What SimbaV2's losses get as `networks`."""

    policy: Network[Gaussian]  # of an observation, before tanh
    critics: Network[jax.Array]  # observation, action -> logits [critics, B, atoms]
    atoms: jax.Array


def critic_loss(step: LossInputs[Transition], config: SimbaConfig, networks: SimbaNetworks) -> Loss:
    """Cross-entropy to the soft return of the target critic with the smallest mean, projected back on the atoms."""
    batch, atoms = step.batch, networks.atoms
    probs_t, log_prob_t = _next_distribution(step, networks)
    soft_atoms = atoms - jnp.exp(step.params["log_temperature"]) * log_prob_t[:, None]
    returns = batch.reward[:, None] + batch.discount[:, None] * soft_atoms
    target = project_onto_atoms(returns, probs_t, atoms)
    logits_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)
    losses = -(target * jax.nn.log_softmax(logits_tm1)).sum(axis=-1)
    chex.assert_shape(losses, (config.critics, batch.size))
    q = return_scale(step) * (jax.nn.softmax(logits_tm1) @ atoms).mean()
    return Loss((step.weights * losses.sum(axis=0)).mean(), {"q": q}, priorities=losses.mean(axis=0))


def _next_distribution(step: LossInputs[Transition], networks: SimbaNetworks) -> tuple[jax.Array, jax.Array]:
    observation = step.batch.next_observation
    a_t, log_prob_t = squashed_sample(networks.policy(step.params["policy"], observation), step.key)
    probs = jax.nn.softmax(networks.critics(step.targets["critic"], observation, a_t))
    return probs[(probs @ networks.atoms).argmin(axis=0), jnp.arange(step.batch.size)], log_prob_t


def policy_loss(step: LossInputs[Transition], config: SimbaConfig, networks: SimbaNetworks) -> Loss:
    """Maximise the smallest critic's mean plus the entropy."""
    observation = step.batch.observation
    action, log_prob = squashed_sample(networks.policy(step.params["policy"], observation), step.key)
    q = (jax.nn.softmax(networks.critics(step.params["critic"], observation, action)) @ networks.atoms).min(axis=0)
    return Loss((jnp.exp(step.params["log_temperature"]) * log_prob - q).mean(), {"entropy": -log_prob.mean()})


def _unit(x: jax.Array, axis: int = -1) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis, keepdims=True) + 1e-16)


def spherical_linear(x: jax.Array, size: int) -> jax.Array:
    """Applies a layer without a bias, in which each output's weights have length 1."""

    def start(shape: Any, dtype: Any) -> jax.Array:
        return _unit(hk.initializers.Orthogonal()(shape, jnp.float32), axis=0).astype(dtype)

    return Linear(size, w_init=start, with_bias=False, name=_ON_THE_SPHERE)(x)


def _gain(x: jax.Array, start: float, stored: float) -> jax.Array:
    """A learned factor for each feature. Adam's steps have one size, so the smaller it is `stored`, the faster."""
    scale = hk.to_module(lambda: hk.get_parameter("scale", x.shape[-1:], init=hk.initializers.Constant(stored)))
    return x * scale("gain")() * (start / stored)


def _blocks(x: jax.Array, sizes: tuple[int, ...], activation: str) -> jax.Array:
    """Each block moves the features part of the way towards a point of its own, along the sphere."""
    width, wide = sizes[0], _EXPANSION * sizes[0]
    x = _unit(jnp.concatenate([x, jnp.full((len(x), 1), _SHIFT)], axis=-1))
    x = _unit(_gain(spherical_linear(x, width), math.sqrt(2 / width), math.sqrt(2 / width)))
    for _ in sizes:
        hidden = getattr(jax.nn, activation)(_gain(spherical_linear(x, wide), math.sqrt(2 / wide), math.sqrt(2 / wide)))
        goal = _unit(spherical_linear(hidden + 1e-8, width))  # with every unit off, it would have no direction
        x = _unit(x + _gain(goal - x, 1 / (len(sizes) + 1), 1 / math.sqrt(width)))
    return x


def _head(x: jax.Array, size: int) -> jax.Array:
    bias = hk.to_module(lambda: hk.get_parameter("b", (size,), init=jnp.zeros))("bias")()
    return spherical_linear(_gain(spherical_linear(x, x.shape[-1]), 1.0, 1.0), size) + bias


def onto_the_sphere(params: Any) -> Any:
    """Restores those lengths after each update, since weights that grew would learn ever more slowly."""
    return {
        name: {"w": _unit(module["w"], axis=0)} if name.startswith(_ON_THE_SPHERE) else module
        for name, module in params.items()
    }


def simba_networks(spec: EnvironmentSpec, config: SimbaConfig) -> SimbaNetworks:
    def features(sizes: tuple[int, ...], observation: Nest, action: jax.Array | None = None) -> jax.Array:
        layers = functools.partial(_blocks, sizes=sizes, activation=config.activation)
        return torso(observation, spec, config, action, layers=layers)

    def policy(observation: Nest) -> Gaussian:
        x = features(config.policy_sizes, observation)
        log_scale = -10.0 + 12.0 * jax.nn.sigmoid(2 * _head(x, spec.action_size))  # from -10 to 2, as SAC's
        return Gaussian(_head(x, spec.action_size), jnp.exp(log_scale))

    def critics(observation: Nest, action: jax.Array) -> jax.Array:
        each = (features(config.hidden_sizes, observation, action) for _ in range(config.critics))
        return jnp.stack([_head(x, config.atoms) for x in each])

    observation = spec.blank_observation(1)
    atoms = config.max_value * jnp.linspace(-1.0, 1.0, config.atoms)
    return SimbaNetworks(Network(policy, observation), Network(critics, observation, spec.blank_action(1)), atoms)


def make_simba(config: SimbaConfig, spec: EnvironmentSpec) -> Agent:
    """SimbaV2, for these settings and spaces."""
    networks = simba_networks(spec, config)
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
            "policy": Objective(policy_loss, ["policy"]),
            "temperature": Objective(temperature_loss, ["log_temperature"]),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=config.target_rate),
        table=TableSpec.off_policy(config),
    )

    def next_value(step: LossInputs[Transition]) -> jax.Array:
        return _next_distribution(step, networks)[0] @ networks.atoms

    return with_return_scale(agent, -config.max_value, config.max_value, next_value)
