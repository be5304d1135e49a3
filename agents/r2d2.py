"""R2D2: recurrent double Q-learning on prioritised, overlapping sequences (Kapturowski et al., 2019)."""

import functools
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import rlax

from ..actors import Decision, Policy, PolicyInputs, epsilon_greedy
from ..configs.built_in.off_policy import R2D2Config
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import Network, Tower, dueling_head, initial_core_state, mask_actions
from ..replay import Sequences, TableSpec, Trajectory
from .agent import Agent
from .return_range import return_scale

__all__ = ["R2D2Config", "R2D2Networks", "make_r2d2", "r2d2_loss"]


@dataclass(frozen=True)
class R2D2Networks:
    """What R2D2's losses get as `networks`."""

    q: Network  # observation, first, state, next_observation=None -> values [B, T, A], next values, states


def r2d2_loss(step: LossInputs[Trajectory], config: R2D2Config, networks: R2D2Networks) -> Loss:
    """n-step double Q-learning on each sequence, after its burn-in."""
    steps = step.batch._replace(state=None, version=None)
    prefix = jax.tree.map(lambda leaf: leaf[:, : config.burn_in], steps)
    batch = jax.tree.map(lambda leaf: leaf[:, config.burn_in :], steps)

    def unroll(params: Any) -> tuple[jax.Array, jax.Array]:
        state = step.batch.state
        if config.burn_in:
            *_, states = networks.q(params, prefix.observation, prefix.first, state)
            state = jax.lax.stop_gradient(jax.tree.map(lambda leaf: leaf[:, -1], states))
        return networks.q(params, batch.observation, batch.first, state, batch.next_observation)[:2]

    (q_tm1, q_t), (_, target_q_t) = unroll(step.params["q"]), unroll(step.targets["q"])
    squash, unsquash = rlax.SIGNED_HYPERBOLIC_PAIR if config.rescale_values else rlax.IDENTITY_PAIR
    returns = jax.vmap(
        functools.partial(rlax.n_step_bootstrapped_returns, n=min(config.n_step, config.sequence_length))
    )(
        r_t=batch.reward,
        discount_t=config.discount * batch.discount,
        v_t=unsquash(rlax.batched_index(target_q_t, q_t.argmax(axis=-1))),
        lambda_t=1.0 - batch.last,
    )
    q = rlax.batched_index(q_tm1, batch.action)
    td_error = jax.lax.stop_gradient(squash(returns)) - q
    chex.assert_shape(td_error, (batch.size, config.sequence_length))
    size, share = jnp.abs(td_error), config.max_priority_weight
    return Loss(
        (step.weights * 0.5 * jnp.square(td_error).mean(axis=1)).mean(),
        metrics={"q": return_scale(step) * jnp.mean(unsquash(q))},
        priorities=share * size.max(axis=1) + (1 - share) * size.mean(axis=1),
    )


def act(step: PolicyInputs, config: R2D2Config, networks: R2D2Networks) -> Decision:
    one_step = jax.tree.map(lambda leaf: leaf[:, None], step.observation)
    outputs = networks.q(step.params["q"], one_step, jnp.zeros((len(step.rank), 1), bool), step.state)
    q, _, state = jax.tree.map(lambda leaf: leaf[:, 0], outputs)
    if step.explaining:
        values = rlax.signed_parabolic(q) if config.rescale_values else q
        return Decision(q.argmax(axis=-1), {"action_values": values, "value": values.max(axis=-1)}, state)
    if step.evaluating:
        return Decision(q.argmax(axis=-1), state=state)
    return Decision(epsilon_greedy(q, config.epsilon ** (1 + config.epsilon_spread * step.rank), step.key), state=state)


def make_r2d2(config: R2D2Config, spec: EnvironmentSpec) -> Agent:
    """Builds R2D2 for these settings and spaces."""

    def q(observation: Nest, first: jax.Array, state: Any, next_observation: Nest = None) -> tuple[Any, Any, Any]:
        tower = Tower(spec, config, config.core, config.core_size, "tower")
        features, states = tower(observation, first, state)
        ahead = features[:, :0] if next_observation is None else tower.look_ahead(next_observation, states)
        both = jnp.concatenate([features, jax.lax.stop_gradient(ahead)], axis=1)
        now, then = jnp.split(dueling_head(both, spec.num_actions, 1, config.dueling)[..., 0], [first.shape[1]], axis=1)
        next_values = None if next_observation is None else mask_actions(then, next_observation, spec)
        return mask_actions(now, observation, spec), next_values, states

    start = functools.partial(initial_core_state, config.core, config.core_size)
    networks = R2D2Networks(Network(q, spec.blank_observation(1, 1), np.ones((1, 1), bool), start(1)))
    sequences = Sequences(config.burn_in + config.sequence_length, config.sequence_period, config.reward_clip)
    return Agent(
        config=config,
        networks=networks,
        groups={"q": Group(networks.q.init, target=True)},
        policy=Policy(act, groups=["q"], initial_state=start()),
        objectives={"q": Objective(r2d2_loss, groups=["q"])},
        schedule=Schedule(config.batch_size, config.updates_per_call, target_period=config.target_period),
        table=TableSpec.off_policy(config, sequences),
    )
