"""What PPO, IMPALA and V-MPO share: one network for policy and value, and how it acts."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import rlax

from ..actors import Decision, Policy, PolicyInputs
from ..configs import ActorCriticConfig
from ..environments import EnvironmentSpec
from ..learners import Group, LossInputs, Prepared
from ..networks import ActorCriticOutputs, Network, actor_critic
from ..networks.actor_critic import initial_state
from ..networks.statistics import normalize_observation, observation_statistics, update_observation_statistics
from ..replay import Trajectory

__all__ = ["ActorCriticNetworks", "lambda_returns"]


@dataclass(frozen=True)
class ActorCriticNetworks:
    network: Network

    def unroll(self, params: Any, batch: Trajectory, look_ahead: bool = False) -> ActorCriticOutputs:
        """The policy and value at every step, and with `look_ahead` the value of every next observation."""
        next_observation = batch.next_observation if look_ahead else None
        return self.network(params, batch.observation, batch.first, batch.state, next_observation)


def lambda_returns(
    batch: Trajectory, next_value: jax.Array, discount: float, trace_decay: float
) -> jax.Array:
    """TD(λ) targets [B, T]. At an episode's end the trace is cut, and a time limit still bootstraps."""
    returns = jax.vmap(rlax.lambda_returns)(
        r_t=batch.reward,
        discount_t=discount * batch.discount,
        v_t=next_value,
        lambda_=trace_decay * ~batch.last,
    )
    return jax.lax.stop_gradient(returns)


def normalize_batch(step: LossInputs[Trajectory], config: ActorCriticConfig, networks: Any) -> Prepared:
    """Normalise with the statistics that the actors had, and only then update them."""
    batch = step.batch
    if not config.normalize_observations:
        return Prepared(batch)
    statistics = step.params["statistics"]
    normalized = batch._replace(
        observation=normalize_observation(statistics, batch.observation),
        next_observation=normalize_observation(statistics, batch.next_observation),
    )
    statistics = update_observation_statistics(statistics, batch.observation, step.axis_name)
    parts = jax.tree.leaves(statistics, is_leaf=lambda node: hasattr(node, "variance"))
    metrics = {
        f"observation_{name}": jnp.concatenate([getattr(part, name).ravel() for part in parts]).mean()
        for name in (("mean", "std") if parts else ())
    }
    return Prepared(normalized, {"statistics": statistics}, metrics)


def act(step: PolicyInputs, config: ActorCriticConfig, networks: ActorCriticNetworks) -> Decision:
    observation = step.observation
    if config.normalize_observations:
        observation = normalize_observation(step.params["statistics"], observation)
    one_step = jax.tree.map(lambda leaf: leaf[:, None], observation)
    outputs = networks.network(
        step.params["network"], one_step, jnp.zeros((len(step.rank), 1), bool), step.state
    )
    policy, state = jax.tree.map(lambda leaf: leaf[:, 0], (outputs.policy, outputs.states))
    action = policy.mode() if step.evaluating else policy.sample(step.key)
    return Decision(action, {"log_prob": policy.log_prob(action)}, state)


def actor_critic_parts(
    config: ActorCriticConfig, spec: EnvironmentSpec, target: bool = False
) -> tuple[ActorCriticNetworks, dict[str, Group], Policy]:
    networks = ActorCriticNetworks(actor_critic(spec, config))
    groups = {"network": Group(networks.network.init, target=target)}
    if config.normalize_observations:
        groups["statistics"] = Group(lambda _: observation_statistics(spec))
    return networks, groups, Policy(act, list(groups), initial_state(spec, config), uses_targets=target)
