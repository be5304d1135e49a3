"""What PPO, IMPALA and V-MPO share: one network for policy and value, and how it acts."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import rlax

from ..actors import Decision, Policy, PolicyInputs
from ..configs import ActorCriticConfig
from ..configs.hyperparameters import may_differ
from ..environments import EnvironmentSpec
from ..learners import Group, Ratio
from ..networks import ActorCriticOutputs, Network, Statistics, actor_critic
from ..networks.actor_critic import initial_state, is_for_value
from ..networks.network import for_inference
from ..replay import Trajectory
from ..runtime.fixed_loops import can_end_early
from .addons.reward_scaling import scale_of

__all__ = ["ActorCriticNetworks", "lambda_returns"]


@dataclass(frozen=True)
class ActorCriticNetworks:
    """What the losses of PPO, IMPALA and V-MPO get as `networks`."""

    network: Network
    scaled_by: tuple[str, ...] = ()  # the groups of statistics that stand between its values and rewards
    min_return_std: float = 0.0
    has_one_mode: bool = False  # only built-in layers without batch norm, so no value depends on the rest of its batch

    def unroll(self, params: Any, batch: Trajectory, look_ahead: bool = False) -> ActorCriticOutputs:
        """Returns the policy and value at every step, and with `look_ahead` the value of every next observation.

        Unless a step is `last`, its next observation must be the following step's observation.
        """
        if look_ahead and self.has_one_mode and can_end_early():
            outputs = self.unroll(params, batch)
            return outputs._replace(next_value=next_values(self.network, params, batch, outputs.value, outputs.states))
        next_observation = batch.next_observation if look_ahead else None
        return self.network(params, batch.observation, batch.first, batch.state, next_observation)

    def features(self, params: Any, batch: Trajectory, torso: int = 0) -> jax.Array:
        """Returns what the policy head sees at every step, [B, T, F]; with `torso=-1`, what the value head sees."""
        return self.network.features(params, batch.observation, batch.first, batch.state, torso=torso)

    def in_reward_units(self, value: jax.Array, params: Any) -> jax.Array | None:
        """Undoes the scaling of a value. Returns None for a policy of format 1, which did not keep the statistics."""
        if not set(self.scaled_by) <= params.keys():
            return None
        if "popart" in self.scaled_by:
            value = params["popart"].mean + popart_scale(params["popart"]) * value
        return value * scale_of(params["returns"], self.min_return_std) if "returns" in self.scaled_by else value


def popart_scale(targets: Statistics) -> jax.Array:
    return jnp.maximum(targets.std, 1e-2)


def explained_variance(value: jax.Array, target: jax.Array) -> Ratio:
    """Returns the share of the targets' variance that the values predict: 1 if they are exact, and 0 if useless."""
    return Ratio(target.var() - (target - value).var(), target.var())


def next_values(network: Network, params: Any, batch: Trajectory, values: jax.Array, states: Any) -> jax.Array:
    """Returns the value of each next observation, which is the following step's unless an episode or sequence ends.

    Only those ends go through the network, one of each sequence at a time. That loop is fast only on a CPU.
    """
    params, observations, values, states = jax.lax.stop_gradient(
        (for_inference(params), batch.next_observation, values, states)
    )
    sequences, times = (jnp.arange(size) for size in values.shape)

    def evaluate_earliest(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        known, waiting = carry
        time = waiting.argmax(axis=1)
        observation, state = jax.tree.map(lambda leaf: jnp.asarray(leaf)[sequences, time], (observations, states))
        one_step = jax.tree.map(lambda leaf: leaf[:, None], observation)
        value = network(params, one_step, jnp.zeros((len(sequences), 1), bool), state).value
        is_found = waiting & (times == time[:, None])
        return jnp.where(is_found, value, known), waiting & ~is_found

    start = (jnp.roll(values, -1, axis=1), batch.last | (times == len(times) - 1))
    return jax.lax.while_loop(lambda carry: carry[1].any(), evaluate_earliest, start)[0]


def lambda_returns(batch: Trajectory, next_value: jax.Array, discount: float, trace_decay: Any) -> jax.Array:
    """Returns TD(λ) targets [B, T]. At an episode's end the trace is cut, and a time limit still bootstraps."""
    returns = jax.vmap(rlax.lambda_returns)(
        r_t=batch.reward, discount_t=discount * batch.discount, v_t=next_value, lambda_=trace_decay * ~batch.last
    )
    return jax.lax.stop_gradient(returns)


def as_single_steps(batch: Trajectory, *shape: int) -> Trajectory:
    """Takes sequences [B, T] apart into rows [B × T, *shape], so that minibatches can shuffle their steps freely."""
    steps = batch._replace(state=None, version=None)
    steps = jax.tree.map(lambda leaf: leaf.reshape(-1, *shape, *leaf.shape[2:]), steps)
    length = batch.reward.shape[1]
    state, version = jax.tree.map(lambda leaf: jnp.repeat(leaf, length, axis=0), (batch.state, batch.version))
    return steps._replace(state=state, version=version)


def act(
    step: PolicyInputs, config: ActorCriticConfig, networks: ActorCriticNetworks, keep_value: bool = False
) -> Decision:
    one_step = jax.tree.map(lambda leaf: leaf[:, None], step.observation)
    outputs = networks.network(step.params["network"], one_step, jnp.zeros((len(step.rank), 1), bool), step.state)
    policy, state = jax.tree.map(lambda leaf: leaf[:, 0], (outputs.policy, outputs.states))
    action = policy.mode() if step.evaluating else policy.sample(step.key)
    if not step.explaining:
        kept = {"value": outputs.value[:, 0]} if keep_value else {}
        return Decision(action, {"log_prob": policy.log_prob(action), **kept}, state)
    value = networks.in_reward_units(outputs.value[:, 0], step.params)
    return Decision(action, {"distribution": policy} | ({} if value is None else {"value": value}), state)


def _rate_factors(config: ActorCriticConfig, params: Any, progress: jax.Array) -> Any:
    """Holds back the policy's layers at first, since an untrained value gives advantages that wreck a good policy."""
    eased_in = jnp.where(config.value_warmup > 0, jnp.clip(progress / config.value_warmup - 1, 0.0, 1.0), 1.0)
    factor = eased_in * config.policy_rate
    return {name: dict.fromkeys(module, 1.0 if is_for_value(name) else factor) for name, module in params.items()}


def actor_critic_parts(
    config: ActorCriticConfig, spec: EnvironmentSpec, target: bool = False
) -> tuple[ActorCriticNetworks, dict[str, Group], Policy]:
    networks = ActorCriticNetworks(
        actor_critic(spec, config),
        scaled_by=("returns",) if config.normalize_rewards else (),
        min_return_std=config.min_return_std,
        has_one_mode=not config.network and ":" not in config.core and config.normalization in ("none", "layer"),
    )
    has_own_rate = may_differ(config.value_warmup, 0) or may_differ(config.policy_rate, 1)
    rate_factors = functools.partial(_rate_factors, config) if has_own_rate else None
    # Each loss compares the policy with the one that acted, or with its target, so both must run in the same mode.
    groups = {"network": Group(networks.network.init, target=target, rate_factors=rate_factors, inference_only=True)}
    return networks, groups, Policy(act, ["network"], initial_state(spec, config), uses_targets=target)
