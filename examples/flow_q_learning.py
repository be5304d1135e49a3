"""Flow Q-learning (Park et al., 2025) on chunks of actions (Li et al., 2025), from a dataset.

A flow learns the dataset's chunks, however many modes they have. A one-step policy imitates the flow, and also climbs
a critic that values whole chunks. The agent chooses a chunk, and then plays it to its end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from point import Point, write_demonstrations

from troupe.actors import Decision, Policy, PolicyInputs
from troupe.agents import Agent
from troupe.configs import OfflineConfig, setting
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective, Schedule
from troupe.networks import Network, dense_layers, linear_head
from troupe.replay import Sequences, TableSpec, Trajectory


@dataclass(frozen=True, kw_only=True)
class FlowQConfig(OfflineConfig):
    hidden_sizes: tuple[int, ...] = (64, 64)
    learning_rate: float = 2e-3
    discount: float = setting(0.95, "Discount factor for one step.", at_least=0, below=1)
    chunk: int = setting(4, "Actions that are chosen at once.", at_least=1, fixed=True)
    flow_steps: int = setting(6, "Euler steps from noise to a chunk.", at_least=1)
    imitation: float = setting(0.1, "Weight of the distance from the flow's chunk (α).", at_least=0)


class Networks(NamedTuple):
    velocity: Network[jax.Array]  # observation, noisy chunk, time -> velocity
    policy: Network[jax.Array]  # observation, noise -> chunk
    critic: Network[jax.Array]  # observation, chunk -> two values [2, B, 1]


def chunks_of(batch: Trajectory) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the first observations, the flat chunks, and which steps belong to the first step's episode."""
    same_episode = jnp.cumsum(batch.last, axis=1) - batch.last == 0
    return batch.observation[:, 0], batch.action.reshape(batch.size, -1), same_episode


def critic_loss(step: LossInputs[Trajectory], config: FlowQConfig, networks: Networks) -> Loss:
    """The critic sees all the actions that earned the rewards, so this n-step target is not biased by the data's."""
    batch, (observation, chunk, same_episode) = step.batch, chunks_of(step.batch)
    reward = (same_episode * batch.reward) @ config.discount ** np.arange(config.chunk)
    terminates = (same_episode & (batch.discount == 0)).any(axis=1)
    following = batch.next_observation[:, -1]
    chunk_t = networks.policy(step.params["policy"], following, jax.random.normal(step.key, chunk.shape))
    q_t = networks.critic(step.targets["critic"], following, chunk_t.clip(-1, 1)).mean(axis=(0, 2))
    target = reward + ~terminates * config.discount**config.chunk * q_t
    q = networks.critic(step.params["critic"], observation, chunk)[..., 0]
    is_usable = same_episode[:, -1] | terminates  # A chunk that a time limit has cut has no target.
    return Loss((is_usable * jnp.square(q - target)).mean(), {"q": q.mean()})


def flow_loss(step: LossInputs[Trajectory], config: FlowQConfig, networks: Networks) -> Loss:
    """Flow matching regresses the velocity along the straight line from noise to a chunk."""
    observation, chunk, same_episode = chunks_of(step.batch)
    noise_key, time_key = jax.random.split(step.key)
    noise, time = jax.random.normal(noise_key, chunk.shape), jax.random.uniform(time_key, (len(chunk), 1))
    velocity = networks.velocity(step.params["velocity"], observation, noise + time * (chunk - noise), time)
    errors = jnp.square(velocity - (chunk - noise)).reshape(*same_episode.shape, -1)
    return Loss((same_episode[..., None] * errors).mean())


def policy_loss(step: LossInputs[Trajectory], config: FlowQConfig, networks: Networks) -> Loss:
    """The policy stays near to what the flow makes of the same noise, so no gradient has to pass through the flow."""
    observation, chunk, _ = chunks_of(step.batch)
    flowed = noise = jax.random.normal(step.key, chunk.shape)
    for turn in range(config.flow_steps):
        time = jnp.full((len(chunk), 1), turn / config.flow_steps)
        flowed += networks.velocity(step.params["velocity"], observation, flowed, time) / config.flow_steps
    own = networks.policy(step.params["policy"], observation, noise)
    distance = jnp.square(own - flowed.clip(-1, 1)).mean()
    q = networks.critic(step.params["critic"], observation, own.clip(-1, 1))
    value = q.mean() / jax.lax.stop_gradient(jnp.abs(q).mean())
    return Loss(config.imitation * distance - value, {"distance": distance})


def act(step: PolicyInputs, config: FlowQConfig, networks: Networks) -> Decision:
    """The state holds the chunk under way, and the place in it. Troupe resets both when an episode starts."""
    chunk, place = step.state
    noise = jax.random.normal(step.key, (len(chunk), chunk[0].size))
    fresh = networks.policy(step.params["policy"], step.observation, noise).reshape(chunk.shape)
    chunk = jnp.where(place[:, None, None] == 0, fresh.clip(-1, 1), chunk)
    return Decision(chunk[jnp.arange(len(chunk)), place], state=(chunk, (place + 1) % config.chunk))


def make_flow_q(config: FlowQConfig, spec: EnvironmentSpec) -> Agent:
    size = config.chunk * spec.action_size
    observation, chunk = spec.blank_observation(1), np.zeros((1, size))

    def layers(*inputs: jax.Array, outputs: int = size) -> jax.Array:
        return linear_head(dense_layers(jnp.concatenate(inputs, axis=-1), config), outputs)

    networks = Networks(
        Network(layers, observation, chunk, np.zeros((1, 1))),
        Network(layers, observation, chunk),
        Network(lambda *inputs: jnp.stack([layers(*inputs, outputs=1) for _ in range(2)]), observation, chunk),
    )
    losses = {"critic": critic_loss, "velocity": flow_loss, "policy": policy_loss}
    return Agent(
        config=config,
        networks=networks,
        groups={name: Group(network.init, target=name == "critic") for name, network in networks._asdict().items()},
        policy=Policy(act, ["policy"], initial_state=(np.zeros((config.chunk, spec.action_size)), 0)),
        objectives={name: Objective(loss, [name]) for name, loss in losses.items()},
        schedule=Schedule(config.batch_size, config.updates_per_call, target_rate=0.02),
        table=TableSpec.offline(config, Sequences(config.chunk, period=1)),
    )


class Wanderer(Point):
    """Its expert ignores the goal, and heads for a new random place every five steps."""

    def expert(self, position: np.ndarray) -> np.ndarray:
        if self.time % 5 == 0:
            self.waypoint = self.np_random.uniform(-1.2, 1.2, 2)
        return np.clip(4 * (self.waypoint - position), -1, 1)


def main(steps: int = 3000, seed: int = 0) -> Result:
    dataset = write_demonstrations(Wanderer(), "wandering.npz", episodes=200, noise=0.1)
    return train(make_flow_q, Point, dataset=dataset, steps=steps, seed=seed)


if __name__ == "__main__":
    print(main())
