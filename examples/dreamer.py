"""A world model that trains its policy in imagination, in the manner of DreamerV3 (Hafner et al., 2025).

A recurrent model with categorical latents learns to predict observations, rewards and endings. The policy and the
critic learn only from rollouts of that model. Troupe scales observations and rewards, which takes symlog's place.
As in the first Dreamer, the policy's gradient passes through the model.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rlax

from troupe.actors import Decision, Policy, PolicyInputs
from troupe.agents import Agent
from troupe.configs import OffPolicyConfig, setting
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective, Schedule
from troupe.networks import Network, dense_layers, gaussian_before_tanh, linear_head, squashed_sample
from troupe.replay import Sequences, TableSpec, Trajectory

MEMORY, LATENTS, CLASSES = 48, 8, 8
MODEL = ("core", "prior", "posterior", "decoder", "outcome")
stop = jax.lax.stop_gradient


@dataclass(frozen=True, kw_only=True)
class DreamerConfig(OffPolicyConfig):
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["silu"] = "silu"
    learning_rate: float = 3e-3
    learning_rate_schedule: Literal["constant", "cosine"] = "cosine"
    max_gradient_norm: float | None = 10.0
    discount: float = 0.97
    batch_size: int = 16
    min_replay_size: int = 50
    samples_per_insert: float = 64
    updates_per_call: int = 4
    horizon: int = setting(12, "Steps of each imagined rollout.", at_least=1)
    entropy_cost: float = setting(1e-3, "Weight of the policy's entropy.", at_least=0)


class State(NamedTuple):
    memory: jax.Array
    latent: jax.Array


def sample(logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one-hot latents whose gradient is that of their probabilities, and those, with 1% of uniform mixed in."""
    probs = 0.99 * jax.nn.softmax(logits.reshape(-1, LATENTS, CLASSES)) + 0.01 / CLASSES
    drawn = jax.nn.one_hot(jax.random.categorical(key, jnp.log(probs)), CLASSES)
    return (drawn + probs - stop(probs)).reshape(len(probs), -1), probs


def observe(networks: Any, params: Any, before: Any, observation: jax.Array, key: jax.Array) -> tuple[State, jax.Array]:
    """Takes the state and action of the step before, and returns the state once `observation` is seen."""
    memory = networks["core"](params["core"], *before)
    latent, probs = sample(networks["posterior"](params["posterior"], memory, observation), key)
    return State(memory, latent), probs


def model_loss(step: LossInputs[Trajectory], config: DreamerConfig, networks: Any) -> Loss:
    params, steps = step.params, step.batch._replace(state=None, version=None)
    steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)

    def advance(before: Any, inputs: tuple[Trajectory, jax.Array]) -> tuple[Any, Any]:
        now, key = inputs
        before = jax.tree.map(lambda leaf: leaf * ~now.first[:, None], before)
        state, posterior = observe(networks, params, before, now.observation, key)
        return (state, now.action), (state, posterior)

    _, seen = jax.lax.scan(advance, step.batch.state, (steps, jax.random.split(step.key, len(steps.reward))))
    (state, posterior), steps = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (seen, steps))
    _, prior = sample(networks["prior"](params["prior"], state.memory), step.key)
    reward, goes_on = networks["outcome"](params["outcome"], *state, steps.action).T
    decoding = jnp.square(networks["decoder"](params["decoder"], *state) - steps.observation).sum(axis=-1)
    outcome = jnp.square(10 * (reward - steps.reward)) + optax.sigmoid_binary_cross_entropy(goes_on, steps.discount)

    def kl(p: jax.Array, q: jax.Array) -> jax.Array:
        return jnp.maximum((p * jnp.log(p / q)).sum(axis=(1, 2)), 1.0)  # The first nat is free.

    loss = 10 * decoding + outcome + kl(stop(posterior), prior) + 0.1 * kl(posterior, stop(prior))
    return Loss(loss.mean(), {"decoding": decoding.mean()}, results={"starts": state})


def policy_loss(step: LossInputs[Trajectory], config: DreamerConfig, networks: Any) -> Loss:
    """Imagines a rollout from every second state of the batch, and maximises its λ-returns."""
    params = step.params

    def imagine(state: State, key: jax.Array) -> tuple[State, Any]:
        action_key, latent_key = jax.random.split(key)
        action, log_prob = squashed_sample(networks["policy"](params["policy"], *stop(state)), action_key)
        reward, goes_on = networks["outcome"](params["outcome"], *state, action).T
        memory = networks["core"](params["core"], state, action)
        after = State(memory, sample(networks["prior"](params["prior"], memory), latent_key)[0])
        value = networks["critic"](step.targets["critic"], *after)[:, 0]
        return after, (state, log_prob, reward, config.discount * jax.nn.sigmoid(goes_on), value)

    starts = jax.tree.map(lambda leaf: leaf[::2], step.results["starts"])
    _, (states, log_prob, *outcomes) = jax.lax.scan(imagine, starts, jax.random.split(step.key, config.horizon))
    returns = jax.vmap(lambda *each: rlax.lambda_returns(*each, lambda_=0.95), 1, 1)(*outcomes)
    weights = stop(jnp.cumprod(outcomes[1], axis=0) / outcomes[1])  # the discounted chance of getting that far
    spread = stop(jnp.maximum(jnp.percentile(returns, 95) - jnp.percentile(returns, 5), 1.0))
    loss = (weights * (config.entropy_cost * log_prob - returns / spread)).mean()
    return Loss(loss, {"entropy": -log_prob.mean()}, results={"imagined": (states, returns, weights)})


def critic_loss(step: LossInputs[Trajectory], config: DreamerConfig, networks: Any) -> Loss:
    states, returns, weights = step.results["imagined"]
    return Loss((weights * jnp.square(networks["critic"](step.params["critic"], *states)[..., 0] - returns)).mean())


def act(step: PolicyInputs, config: DreamerConfig, networks: Any) -> Decision:
    latent_key, action_key = jax.random.split(step.key)
    state, _ = observe(networks, step.params, step.state, step.observation, latent_key)
    policy = networks["policy"](step.params["policy"], *state)
    action = jnp.tanh(policy.loc) if step.evaluating else squashed_sample(policy, action_key)[0]
    return Decision(action, state=(state, action))


def make_dreamer(config: DreamerConfig, spec: EnvironmentSpec) -> Agent:
    seen, action = spec.blank_observation(1), spec.blank_action(1)
    state = State(np.zeros((1, MEMORY), np.float32), np.zeros((1, LATENTS * CLASSES), np.float32))

    def layers(outputs: int) -> Any:
        return lambda *inputs: linear_head(dense_layers(jnp.concatenate(inputs, axis=-1), config), outputs)

    def core(state: State, action: jax.Array) -> jax.Array:
        inputs = jax.nn.silu(hk.Linear(MEMORY)(state.latent) + hk.Linear(MEMORY)(action))
        return hk.GRU(MEMORY)(inputs, state.memory)[0]

    networks = {
        "core": Network(core, state, action),
        "prior": Network(layers(LATENTS * CLASSES), state.memory),
        "posterior": Network(layers(LATENTS * CLASSES), state.memory, seen),
        "decoder": Network(layers(seen.size), *state),
        "outcome": Network(layers(2), *state, action),
        "policy": Network(lambda *inputs: gaussian_before_tanh(layers(2 * action.size)(*inputs)), *state),
        "critic": Network(layers(1), *state),
    }
    return Agent(
        config=config,
        networks=networks,
        groups={name: Group(network.init, target=name == "critic") for name, network in networks.items()},
        policy=Policy(act, ["core", "posterior", "policy"], jax.tree.map(lambda leaf: leaf[0], (state, action))),
        objectives={
            "model": Objective(model_loss, MODEL),
            "policy": Objective(policy_loss, ["policy"]),
            "critic": Objective(critic_loss, ["critic"]),
        },
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=0.05),
        table=TableSpec.off_policy(config, Sequences(length=16, period=4)),
    )


def pendulum_without_speed() -> gymnasium.Env:
    """Shows only the angle, so that an agent must remember how it has changed."""
    space = gymnasium.spaces.Box(-1, 1, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), lambda seen: seen[:2], space)


def main(steps: int = 3000, seed: int = 0) -> Result:
    return train(make_dreamer, pendulum_without_speed, steps=steps, seed=seed)


if __name__ == "__main__":
    print(main())
