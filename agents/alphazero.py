"""AlphaZero: imitate a tree search that the network itself guides (Silver et al., 2018).

The search is Gumbel's, which improves on the network even with few simulations (Danihelka et al., 2022).
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..actors import Decision, Planning, Policy, PolicyInputs, epsilon_greedy
from ..configs.built_in.off_policy import AlphaZeroConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import ActionDistribution, Network, distribution_head, for_inference, linear_head, torso
from ..networks.heads import FORBIDDEN
from ..replay import Sequences, TableSpec, Trajectory, Uniform
from ..runtime.errors import import_extra
from .actor_critic import lambda_returns
from .agent import Agent

__all__ = ["AlphaZeroConfig", "AlphaZeroNetworks", "alphazero_loss", "make_alphazero", "search"]


@dataclass(frozen=True)
class AlphaZeroNetworks:
    """What AlphaZero's loss gets as `networks`."""

    network: Network[tuple[ActionDistribution, jax.Array]]  # observation -> policy, and values [B] of who is to move


def alphazero_loss(step: LossInputs[Trajectory], config: AlphaZeroConfig, networks: AlphaZeroNetworks) -> Loss:
    """The cross-entropy to the search's policy, plus the value's squared error to the λ-return.

    A sequence holds both players' moves. As in the search, each move is discounted, and `batch.discount` is negative
    where the turn passes to the opponent.
    """
    batch, params = step.batch, step.params["network"]
    observation, following, weights = jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:]),
        (batch.observation, batch.next_observation, batch.extras["search"]),
    )
    policy, value = networks.network(params, observation)
    v_t = networks.network(for_inference(params), following)[1].reshape(batch.reward.shape)
    # What follows either player's random move says nothing of the position's value, so the trace stops before one.
    is_searched = ~batch.extras["is_random"]
    returns = lambda_returns(batch, v_t, config.discount, config.trace_decay * jnp.roll(is_searched, -1, axis=1))
    value_loss = (is_searched.ravel() * jnp.square(returns.ravel() - value)).mean()
    policy_loss = -(weights * jax.nn.log_softmax(_logits(policy))).sum(axis=-1).mean()
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": policy.entropy().mean()}
    return Loss(policy_loss + config.value_cost * value_loss, metrics)


def search(step: PolicyInputs, planning: Planning, config: AlphaZeroConfig, networks: AlphaZeroNetworks) -> Any:
    """Searches a zero-sum game from each state, and returns mctx's `PolicyOutput`."""
    mctx = import_extra("mctx", "search", "AlphaZero")

    def expand(params: Any, key: jax.Array, action: jax.Array, node: Any) -> tuple[Any, Any]:
        state, was_over = node
        state, ply = planning.step(key, state, action)
        policy, value = networks.network(params, ply.observation)
        is_over = was_over | ply.terminated
        discount = jnp.where(is_over, 0.0, jnp.where(ply.is_same_player, config.discount, -config.discount))
        reward = jnp.where(was_over, 0.0, ply.reward)
        found = mctx.RecurrentFnOutput(
            reward=reward, discount=discount, prior_logits=_logits(policy), value=value * ~is_over
        )
        return found, (state, is_over)

    policy, value = networks.network(step.params["network"], step.observation)
    root = mctx.RootFnOutput(
        prior_logits=_logits(policy), value=value, embedding=(planning.state, jnp.zeros(len(value), bool))
    )
    return mctx.gumbel_muzero_policy(
        step.params["network"],
        step.key,
        root,
        expand,
        config.simulations,
        invalid_actions=_logits(policy) <= FORBIDDEN,
        max_num_considered_actions=config.considered_actions,
        gumbel_scale=0.0 if step.evaluating else 1.0,
    )


def act(step: PolicyInputs, config: AlphaZeroConfig, networks: AlphaZeroNetworks) -> Decision:
    """Without the game's state, as in a loaded policy, the network plays alone."""
    policy, value = networks.network(step.params["network"], step.observation)
    if step.planning:
        found = search(step, step.planning, config, networks)
        if step.evaluating:
            return Decision(found.action)
        # Good players soon repeat a few games, and would never learn what to do after a mistake.
        chosen = jax.nn.one_hot(found.action, found.action_weights.shape[-1])
        allowed = jnp.where(_logits(policy) > FORBIDDEN, chosen, FORBIDDEN)
        action = epsilon_greedy(allowed, config.epsilon, jax.random.fold_in(step.key, 1))
        return Decision(action, {"search": found.action_weights, "is_random": action != found.action})
    if step.explaining:
        return Decision(policy.mode(), {"distribution": policy, "value": value})
    action = policy.mode() if step.evaluating else policy.sample(step.key)
    return Decision(action, {"search": jax.nn.softmax(_logits(policy)), "is_random": jnp.zeros(len(value), bool)})


def _logits(policy: ActionDistribution) -> jax.Array:
    return policy.parts.logits[:, 0]


def make_alphazero(config: AlphaZeroConfig, spec: EnvironmentSpec) -> Agent:
    """Builds AlphaZero for these settings and spaces."""

    def network(observation: Nest) -> tuple[ActionDistribution, jax.Array]:
        features = torso(observation, spec, config)
        return distribution_head(features, observation, spec), linear_head(features, 1)[:, 0]

    networks = AlphaZeroNetworks(Network(network, spec.blank_observation(1)))
    return Agent(
        config=config,
        networks=networks,
        groups={"network": Group(networks.network.init)},
        policy=Policy(act, groups=["network"]),
        objectives={"alphazero": Objective(alphazero_loss, ["network"])},
        schedule=Schedule(config.batch_size, config.updates_per_call),
        table=TableSpec(
            Sequences(config.sequence_length, config.sequence_length, config.reward_clip),
            Uniform(config.replay_size, config.min_replay_size, config.samples_per_insert),
        ),
    )
