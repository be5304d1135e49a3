"""DQN: learn action values by regression on bootstrapped targets (Mnih et al., 2015).

`q_loss` chooses among its descendants: double Q-learning (van Hasselt et al., 2016), Munchausen
(Vieillard et al., 2020), categorical (Bellemare et al., 2017) and quantile (Dabney et al., 2018).
With `noisy` layers and the other switches, it is Rainbow (Hessel et al., 2018).
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import rlax

from ..actors import Decision, Policy, PolicyInputs, epsilon_greedy, falling_epsilon, greedy
from ..configs.built_in.off_policy import DQNConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Network, dueling_head, for_inference, mask_actions, noisy_layers, torso
from ..networks.heads import FORBIDDEN
from ..replay import TableSpec, Transition
from .agent import Agent
from .return_range import return_scale, with_return_scale

__all__ = [
    "DQNConfig",
    "DQNNetworks",
    "categorical_loss",
    "double_categorical_loss",
    "double_q_loss",
    "make_dqn",
    "munchausen_loss",
    "q_learning_loss",
    "quantile_loss",
]


@dataclass(frozen=True)
class DQNNetworks:
    """What DQN's losses get as `networks`."""

    # From an observation to values [B, A]. With distribution=True, also to logits or quantiles [B, A, atoms].
    q: Network[Any]


def q_learning_loss(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks) -> Loss:
    """Bootstrap from the target network's best value."""
    q_t = networks.q(step.targets["q"], step.batch.next_observation)
    return _regress(step, config, networks, step.batch.reward + step.batch.discount * q_t.max(axis=-1))


def double_q_loss(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks) -> Loss:
    """The online network chooses the next action, and the target network values it."""
    batch = step.batch
    a_t = networks.q(for_inference(step.params["q"]), batch.next_observation).argmax(axis=-1)
    q_t = rlax.batched_index(networks.q(step.targets["q"], batch.next_observation), a_t)
    return _regress(step, config, networks, batch.reward + batch.discount * q_t)


def munchausen_loss(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks) -> Loss:
    """Add the scaled log-probability of the action to the reward, and bootstrap from the soft value."""
    batch, temperature = step.batch, config.munchausen_temperature
    log_policy = jax.nn.log_softmax(networks.q(step.targets["q"], batch.observation) / temperature)
    bonus = jnp.clip(temperature * rlax.batched_index(log_policy, batch.action), -1.0, 0.0)
    q_t = networks.q(step.targets["q"], batch.next_observation)
    v_t = temperature * jax.nn.logsumexp(q_t / temperature, axis=-1)
    return _regress(step, config, networks, batch.reward + config.munchausen_scale * bonus + batch.discount * v_t)


def _regress(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks, target: jax.Array) -> Loss:
    q_tm1 = rlax.batched_index(networks.q(step.params["q"], step.batch.observation), step.batch.action)
    td_error = jax.lax.stop_gradient(target) - q_tm1
    chex.assert_shape(td_error, (step.batch.size,))
    losses = rlax.huber_loss(td_error, delta=config.huber_delta)
    return Loss(
        (step.weights * losses).mean(), metrics={"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error)
    )


def categorical_loss(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks) -> Loss:
    """Cross-entropy to the next state's return distribution, shifted and projected back on the atoms."""
    q_t, logits_t = networks.q(step.targets["q"], step.batch.next_observation, distribution=True)
    return _cross_entropy(step, config, networks, logits_t, selector=q_t)


def double_categorical_loss(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks) -> Loss:
    """Like `categorical_loss`, but the online network chooses the next action. This is Rainbow's loss."""
    _, logits_t = networks.q(step.targets["q"], step.batch.next_observation, distribution=True)
    selector = networks.q(for_inference(step.params["q"]), step.batch.next_observation)
    return _cross_entropy(step, config, networks, logits_t, selector)


def _cross_entropy(
    step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks, logits_t: jax.Array, selector: jax.Array
) -> Loss:
    batch, atoms = step.batch, _atoms(config)
    q_tm1, logits_tm1 = networks.q(step.params["q"], batch.observation, distribution=True)
    losses = jax.vmap(functools.partial(rlax.categorical_double_q_learning, q_atoms_tm1=atoms, q_atoms_t=atoms))(
        q_logits_tm1=logits_tm1,
        a_tm1=batch.action,
        r_t=batch.reward,
        discount_t=batch.discount,
        q_logits_t=logits_t,
        q_t_selector=selector,
    )
    q = return_scale(step) * rlax.batched_index(q_tm1, batch.action).mean()
    return Loss((step.weights * losses).mean(), {"q": q}, losses)


def quantile_loss(step: LossInputs[Transition], config: DQNConfig, networks: DQNNetworks) -> Loss:
    """Quantile Huber regression on the next state's quantiles."""
    batch, fractions = step.batch, (jnp.arange(config.atoms) + 0.5) / config.atoms
    q_tm1, quantiles_tm1 = networks.q(step.params["q"], batch.observation, distribution=True)
    q_t, quantiles_t = networks.q(step.targets["q"], batch.next_observation, distribution=True)
    rows = jnp.arange(batch.size)
    target = batch.reward[:, None] + batch.discount[:, None] * quantiles_t[rows, q_t.argmax(axis=-1)]
    regress = functools.partial(rlax.quantile_regression_loss, tau_src=fractions, huber_param=config.huber_delta)
    losses = jax.vmap(regress)(dist_src=quantiles_tm1[rows, batch.action], dist_target=target)
    q = return_scale(step) * rlax.batched_index(q_tm1, batch.action).mean()
    return Loss((step.weights * losses).mean(), {"q": q}, losses)


def _atoms(config: DQNConfig) -> jax.Array:
    return jnp.linspace(config.min_value, config.max_value, config.atoms)


_LOSSES = {
    "q_learning": q_learning_loss,
    "double": double_q_loss,
    "munchausen": munchausen_loss,
    "categorical": categorical_loss,
    "double_categorical": double_categorical_loss,
    "quantile": quantile_loss,
}


def act(step: PolicyInputs, config: DQNConfig, networks: DQNNetworks) -> jax.Array | Decision:
    if step.evaluating:
        q = networks.q(step.params["q"], step.observation)
        return greedy(jnp.where(q > FORBIDDEN, return_scale(step) * q, q), step)
    noise = {"noise_key": jax.random.fold_in(step.key, 1)} if config.noisy else {}
    q = networks.q(step.params["q"], step.observation, **noise)
    epsilon = falling_epsilon(step, config.epsilon_start, config.epsilon_end, config.exploration_fraction)
    return epsilon_greedy(q, epsilon, step.key)


def make_dqn(config: DQNConfig, spec: EnvironmentSpec) -> Agent:
    """Builds DQN for these settings and spaces."""
    is_categorical = config.q_loss in ("categorical", "double_categorical")
    points = config.atoms if is_categorical or config.q_loss == "quantile" else 1

    def q(
        observation: Nest, distribution: bool = False, noise_key: jax.Array | None = None
    ) -> jax.Array | tuple[jax.Array, jax.Array]:
        with noisy_layers(config.initial_noise, noise_key) if config.noisy else contextlib.nullcontext():
            outputs = dueling_head(torso(observation, spec, config), spec.num_actions, points, config.dueling)
        values = jax.nn.softmax(outputs) @ _atoms(config) if is_categorical else outputs.mean(axis=-1)
        values = mask_actions(values, observation, spec)
        return (values, outputs) if distribution else values

    networks = DQNNetworks(Network(q, spec.blank_observation(1)))
    agent = Agent(
        config=config,
        networks=networks,
        groups={"q": Group(networks.q.init, target=True)},
        policy=Policy(act, groups=["q"]),
        objectives={"q": Objective(_LOSSES[config.q_loss], groups=["q"])},
        schedule=Schedule(config.batch_size, config.updates_per_call, target_period=config.target_period),
        table=TableSpec.off_policy(config),
    )

    def next_value(step: LossInputs[Transition]) -> jax.Array:
        return networks.q(step.targets["q"], step.batch.next_observation).max(axis=-1)

    return with_return_scale(agent, config.min_value, config.max_value, next_value) if is_categorical else agent
