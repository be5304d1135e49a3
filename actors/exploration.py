"""These functions choose actions, and several agents share them."""

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.games.joint import spec_of_agent
from ..environments.specs.game import AGENTS
from ..environments.specs.masks import allowed_actions
from ..environments.specs.spaces import Nest, Space, flatten, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..networks.distributions import ActionDistribution
from ..networks.heads import FORBIDDEN
from .policy import Decision, PolicyInputs


def epsilon_greedy(values: jax.Array, epsilon: jax.Array | float, key: jax.Array) -> jax.Array:
    """Returns the best action of `values` [B, A], or with probability ε any that `mask_actions` left allowed."""
    draws = jax.random.uniform(key, (len(values), values.shape[1] + 1))
    any_allowed = jnp.where(values > FORBIDDEN, draws[:, 1:], -1.0)
    return jnp.where((draws[:, 0] < epsilon)[:, None], any_allowed, values).argmax(axis=-1)


def falling_epsilon(step: PolicyInputs, start: float, end: float, fraction: float) -> jax.Array:
    """Returns an ε that falls linearly from `start` to `end`, over the first `fraction` of the run."""
    return start + jnp.minimum(step.progress / fraction, 1.0) * (end - start)


def random_at_first(action: jax.Array, normal_noise: jax.Array, step: PolicyInputs, random_steps: int) -> jax.Array:
    """Returns `action` clipped to [-1, 1], or a uniform action during the run's first `random_steps`."""
    uniform = jax.lax.erf(normal_noise / jnp.sqrt(2.0))  # This spares a second draw.
    return jnp.where(step.env_steps < random_steps, uniform, jnp.clip(action, -1.0, 1.0))


def random_choice_at_first(policy: ActionDistribution, step: PolicyInputs, random_steps: int) -> jax.Array:
    """Samples a policy over one `Discrete` action, or any allowed action during the run's first `random_steps`."""
    logits = policy.parts.logits[:, 0]
    return jax.random.categorical(
        step.key, jnp.where((step.env_steps < random_steps) & (logits > FORBIDDEN), 0, logits)
    )


def greedy(values: jax.Array, step: PolicyInputs) -> jax.Array | Decision:
    """Returns the best action of `values` [B, A], with those values if `step` asks for an explanation."""
    action = values.argmax(axis=-1)
    return Decision(action, {"action_values": values, "value": values.max(axis=-1)}) if step.explaining else action


def mode_or_sample(distribution: ActionDistribution, step: PolicyInputs) -> Nest | Decision:
    """Returns a sample, or the mode when evaluating. It adds the distribution if `step` asks for an explanation."""
    action = distribution.mode() if step.evaluating else distribution.sample(step.key)
    return Decision(action, {"distribution": distribution}) if step.explaining else action


def random_action(spec: EnvironmentSpec, observation: Nest, key: jax.Array) -> Nest:
    """Draws uniformly among the actions that the mask allows, for a batch of observations."""
    count = len(jax.tree.leaves(observation)[0])
    keys = iter(jax.random.split(key, len(flatten(spec.action, spec.action))))

    def draw(space: Space, allowed: jax.Array | None) -> jax.Array:
        shape = (count, *space.blank_action().shape)
        if space.is_continuous:
            return jax.random.uniform(next(keys), shape, minval=-1.0)
        if allowed is None:
            return jax.random.randint(next(keys), shape, 0, space.categories.reshape(shape[1:]))
        return (jax.random.uniform(next(keys), allowed.shape) + allowed).argmax(axis=-1).reshape(shape)

    return map_spaces(draw, spec.action, allowed_actions(spec, observation, jnp))


def random_action_on_host(spec: EnvironmentSpec, observation: Nest, count: int, random: np.random.Generator) -> Nest:
    """Does in NumPy what `random_action` does, and in a game for every agent."""
    if spec.game:
        own = {name: (spec_of_agent(spec, name), observation[AGENTS][name]) for name in spec.game.agents}
        return {name: random_action_on_host(*each, count, random) for name, each in own.items()}

    def draw(space: Space, blank: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if space.is_continuous:
            return random.uniform(-1, 1, blank.shape)
        if allowed is None:
            return random.integers(space.categories.reshape(blank.shape[1:]), size=blank.shape)
        return (random.random(allowed.shape) + allowed).argmax(axis=-1).reshape(blank.shape)

    return map_spaces(draw, spec.action, spec.blank_action(count), allowed_actions(spec, observation))
