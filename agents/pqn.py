"""PQN: Q(λ) on fresh steps of many environments, with no replay and no target network (Gallici et al., 2024).

Layer normalisation keeps the bootstrapping stable in their place.
"""

from dataclasses import dataclass

import chex
import jax
import rlax

from ..actors import Decision, Policy, PolicyInputs, epsilon_greedy, falling_epsilon, greedy
from ..configs.built_in.on_policy import PQNConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Prepared, Schedule
from ..networks import Network, for_inference, linear_head, mask_actions, torso
from ..replay import Queue, Sequences, TableSpec, Trajectory
from .actor_critic import as_single_steps, lambda_returns
from .agent import Agent
from .return_range import return_scale

__all__ = ["PQNConfig", "PQNNetworks", "make_pqn", "pqn_loss", "prepare"]


@dataclass(frozen=True)
class PQNNetworks:
    """`q(params, observation)` gives the action values [B, A]."""

    q: Network


def prepare(step: LossInputs[Trajectory], config: PQNConfig, networks: PQNNetworks) -> Prepared:
    """Take the sequences [B, T] apart into steps [B × T], each with its λ-return of greedy values in `extras`."""
    batch, steps = step.batch, as_single_steps(step.batch)
    v_t = networks.q(for_inference(step.params["q"]), steps.next_observation).max(axis=-1)
    target = lambda_returns(batch, v_t.reshape(batch.reward.shape), config.discount, config.trace_decay)
    steps = steps._replace(extras=dict(steps.extras) | {"return": target.ravel()})
    return Prepared(steps, raw_batch=step.raw_batch and as_single_steps(step.raw_batch))


def pqn_loss(step: LossInputs[Trajectory], config: PQNConfig, networks: PQNNetworks) -> Loss:
    """Half the squared error between the value of the action taken and its λ-return."""
    batch = step.batch
    q_tm1 = rlax.batched_index(networks.q(step.params["q"], batch.observation), batch.action)
    chex.assert_equal_shape([q_tm1, batch.extras["return"]])
    return Loss(rlax.l2_loss(q_tm1, batch.extras["return"]).mean(), metrics={"q": return_scale(step) * q_tm1.mean()})


def act(step: PolicyInputs, config: PQNConfig, networks: PQNNetworks) -> jax.Array | Decision:
    q = networks.q(step.params["q"], step.observation)
    if step.evaluating:
        return greedy(q, step)
    epsilon = falling_epsilon(step, config.epsilon_start, config.epsilon_end, config.exploration_fraction)
    return epsilon_greedy(q, epsilon, step.key)


def make_pqn(config: PQNConfig, spec: EnvironmentSpec) -> Agent:
    """PQN for an environment with discrete actions."""

    def q(observation: Nest) -> jax.Array:
        return mask_actions(linear_head(torso(observation, spec, config), spec.num_actions), observation, spec)

    networks = PQNNetworks(Network(q, spec.blank_observation(1)))
    return Agent(
        config=config,
        networks=networks,
        groups={"q": Group(networks.q.init)},
        policy=Policy(act, groups=["q"]),
        objectives={"q": Objective(pqn_loss, groups=["q"])},
        schedule=Schedule(config.num_envs, epochs=config.epochs, minibatches=config.minibatches, prepare=prepare),
        table=TableSpec(
            Sequences(config.sequence_length, config.sequence_length, config.reward_clip), Queue(on_policy=True)
        ),
    )
