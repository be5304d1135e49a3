"""SAC for actions of several parts: a sum over the discrete ones, a sample of the rest (Delalleau et al., 2019)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..actors import PolicyInputs, random_at_first
from ..configs.built_in.off_policy import SACConfig
from ..environments import EnvironmentSpec, Nest
from ..environments.specs.masks import allowed_actions
from ..environments.specs.spaces import Space, describe, flatten, map_spaces
from ..learners import Loss, LossInputs
from ..networks import Gaussian, Network, gaussian_before_tanh, linear_head, squashed_sample, torso
from ..networks.heads import FORBIDDEN, choice_logits
from ..replay import Transition
from ..runtime.errors import TroupeError
from .discrete_sac import regress

__all__ = ["MixedPolicy", "MixedSACNetworks", "act", "critic_loss", "policy_loss", "temperature_loss"]

MOST_COMBINATIONS = 4096


class MixedPolicy(NamedTuple):
    """Independent choices, and one Gaussian for all continuous parts, in the order of the action's parts."""

    logits: list[jax.Array]  # [B, categories] for each choice
    gaussian: Gaussian  # before tanh

    def joint_log_probs(self) -> jax.Array:
        """Returns the log-probability of every combination of choices, [B, C]. The last choice varies fastest."""
        joint = jnp.zeros((len(self.gaussian.loc), 1))
        for logits in self.logits:
            joint = (joint[:, :, None] + jax.nn.log_softmax(logits)[:, None]).reshape(len(joint), -1)
        return joint


@dataclass(frozen=True)
class MixedSACNetworks:
    """What SAC's losses get as `networks` when an action is neither one `Box` nor one `Discrete`."""

    policy: Network[MixedPolicy]  # of an observation
    critics: Network[jax.Array]  # observation, continuous parts [B, D] -> values [critics, B, C]
    spec: EnvironmentSpec


def _entropies(policy: MixedPolicy, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the combinations' probabilities, a continuous sample, and the entropies of both as [B, 2]."""
    log_probs, (sample, log_density) = policy.joint_log_probs(), squashed_sample(policy.gaussian, key)
    probs = jnp.exp(log_probs)
    return probs, sample, -jnp.stack([(probs * log_probs).sum(axis=-1), log_density], axis=-1)


def soft_value(step: LossInputs[Transition], networks: MixedSACNetworks, critic: Nest, observation: Nest) -> jax.Array:
    """Returns the smallest critic's mean under the policy, plus each kind of entropy times its own α, as [B]."""
    probs, sample, entropies = _entropies(networks.policy(step.params["policy"], observation), step.key)
    q = networks.critics(critic, observation, sample).min(axis=0)
    return (probs * q).sum(axis=-1) + entropies @ jnp.exp(step.params["log_temperature"])


def critic_loss(step: LossInputs[Transition], config: SACConfig, networks: MixedSACNetworks) -> Loss:
    """Regress every critic on the soft value of the next state."""
    v_t = soft_value(step, networks, step.targets["critic"], step.batch.next_observation)
    combination, continuous = _split(networks.spec, step.batch.action)
    return regress(step, networks.critics(step.params["critic"], step.batch.observation, continuous), combination, v_t)


def policy_loss(step: LossInputs[Transition], config: SACConfig, networks: MixedSACNetworks) -> Loss:
    """Maximise the soft value."""
    return Loss(-soft_value(step, networks, step.params["critic"], step.batch.observation).mean())


def temperature_loss(step: LossInputs[Transition], config: SACConfig, networks: MixedSACNetworks) -> Loss:
    """Tune two temperatures. With one, entropy in the choices could make up for none in the continuous parts."""
    policy, log_alphas = networks.policy(step.params["policy"], step.batch.observation), step.params["log_temperature"]
    _, sample, entropies = _entropies(policy, step.key)
    most = jnp.log((policy.joint_log_probs() > FORBIDDEN / 2).sum(axis=-1)).mean()
    targets = jnp.stack([config.target_entropy_share * most, config.target_entropy * sample.shape[-1]])
    entropy, alpha = entropies.mean(axis=0), jnp.exp(log_alphas)
    metrics = {"discrete_entropy": entropy[0], "discrete_alpha": alpha[0], "entropy": entropy[1], "alpha": alpha[1]}
    return Loss(log_alphas @ (entropy - targets), metrics)


def act(step: PolicyInputs, config: SACConfig, networks: MixedSACNetworks) -> Nest:
    """Samples an action, or takes the likeliest choices and the squashed mean when evaluating."""
    logits, (loc, scale) = networks.policy(step.params["policy"], step.observation)
    if step.evaluating:
        return _as_action(networks.spec, [each.argmax(axis=-1) for each in logits], jnp.tanh(loc))
    key, *keys = jax.random.split(step.key, 1 + len(logits))
    noise, is_random = jax.random.normal(key, loc.shape), step.env_steps < config.random_steps
    choices = [
        jax.random.categorical(key, jnp.where(is_random & (each > FORBIDDEN), 0, each))
        for key, each in zip(keys, logits, strict=True)
    ]
    continuous = random_at_first(jnp.tanh(loc + scale * noise), noise, step, config.random_steps)
    return _as_action(networks.spec, choices, continuous)


def _split(spec: EnvironmentSpec, action: Nest) -> tuple[jax.Array, jax.Array]:
    """Returns the index [B] of each action's combination of choices, and its continuous parts [B, D]."""
    parts = flatten(spec.action, action)
    index, continuous = jnp.zeros(len(parts[0]), jnp.int32), [jnp.zeros((len(parts[0]), 0))]
    for space, part in zip(flatten(spec.action, spec.action), parts, strict=True):
        if space.is_continuous:
            continuous.append(part)
        for place, count in enumerate(_categories(space)):
            index = index * count + part.reshape(len(part), -1)[:, place]
    return index, jnp.concatenate(continuous, axis=-1)


def _as_action(spec: EnvironmentSpec, choices: list[jax.Array], continuous: jax.Array) -> Nest:
    left = {False: iter(choices), True: (continuous[:, place] for place in range(continuous.shape[1]))}

    def part(space: Space) -> jax.Array:
        columns = [next(left[space.is_continuous]) for _ in range(space.size)]
        return columns[0] if space.kind == "Discrete" else jnp.stack(columns, axis=-1)

    return map_spaces(part, spec.action)


def _categories(space: Space) -> list[int]:
    return [] if space.is_continuous else space.categories.ravel().tolist()


def mixed_sac_networks(spec: EnvironmentSpec, config: SACConfig) -> MixedSACNetworks:
    """Returns the policy, and critics that value every combination of choices at once."""
    spaces = flatten(spec.action, spec.action)
    size = sum(space.size for space in spaces if space.is_continuous)
    combinations = math.prod(count for space in spaces for count in _categories(space))
    if combinations > MOST_COMBINATIONS:
        raise TroupeError(
            f"SAC values every combination of an action's choices, up to {MOST_COMBINATIONS:,}, and "
            f"{describe(spec.action)} has {combinations:,}. Try ppo, impala or vmpo."
        )

    def policy(observation: Nest) -> MixedPolicy:
        features = torso(observation, spec, config)
        outputs = linear_head(features, 2 * size) if size else features[:, :0]
        choices, masks = [], flatten(spec.action, allowed_actions(spec, observation, jnp))
        for space, allowed in zip(spaces, masks, strict=True):
            if not space.is_continuous:
                logits = choice_logits(features, space, allowed)
                choices += [logits[:, place, :count] for place, count in enumerate(_categories(space))]
        return MixedPolicy(choices, gaussian_before_tanh(outputs))

    def critics(observation: Nest, continuous: jax.Array) -> jax.Array:
        features = (torso(observation, spec, config, continuous) for _ in range(config.critics))
        return jnp.stack([linear_head(each, combinations) for each in features])

    observation, continuous = spec.blank_observation(1), np.zeros((1, size), np.float32)
    return MixedSACNetworks(Network(policy, observation), Network(critics, observation, continuous), spec)
