"""An ensemble of cloned policies, moved as particles by Stein variational gradient descent (Liu and Wang, 2016).

The loss is each particle's negative log-posterior. The Stein step, which shares gradients between near
particles and pushes them apart, is an optax transformation.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from point import Point, write_demonstrations

from troupe.actors import Policy
from troupe.agents import Agent
from troupe.configs import OfflineConfig, setting
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective, Schedule
from troupe.networks import Network, deterministic_policy
from troupe.replay import TableSpec


@dataclass(frozen=True, kw_only=True)
class SteinConfig(OfflineConfig):
    particles: int = setting(8, "Policies in the ensemble.", at_least=2)
    evidence: float = setting(1000.0, "Weight of the data against a standard normal prior.", above=0)


def stein_gradients(gradients: Any, particles: Any) -> Any:
    points, slopes = (jax.vmap(lambda tree: ravel_pytree(tree)[0])(each) for each in (particles, gradients))
    offsets = points[:, None] - points[None]
    distances = jnp.square(offsets).sum(axis=-1)
    bandwidth = jnp.median(distances) / jnp.log(len(points))
    kernel = jnp.exp(-distances / bandwidth)
    repulsion = 2 / bandwidth * (kernel[..., None] * offsets).sum(axis=1)
    unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], particles))[1]
    return jax.vmap(unravel)((kernel @ slopes - repulsion) / len(points))


def actions_of(particles: Any, observation: jax.Array, network: Network) -> jax.Array:
    return jax.vmap(network, in_axes=(0, None))(particles, observation)


def posterior_loss(step: LossInputs, config: SteinConfig, network: Network) -> Loss:
    actions = actions_of(step.params["particles"], step.batch.observation, network)
    errors = jnp.square(actions - step.batch.action).mean(axis=(1, 2))
    prior = optax.tree.norm(step.params["particles"], squared=True) / 2
    return Loss(
        config.evidence * errors.sum() + prior, {"error": errors.mean(), "disagreement": actions.std(axis=0).mean()}
    )


def make_ensemble(config: SteinConfig, spec: EnvironmentSpec) -> Agent:
    network = deterministic_policy(spec, config)
    particles = Group(
        lambda key: jax.vmap(network.init)(jax.random.split(key, config.particles)),
        optimizer=optax.chain(optax.stateless(stein_gradients), optax.adam(config.learning_rate)),
    )
    return Agent(
        config=config,
        networks=network,
        groups={"particles": particles},
        policy=Policy(
            lambda step, *_: actions_of(step.params["particles"], step.observation, network).mean(0), ["particles"]
        ),
        objectives={"posterior": Objective(posterior_loss, ["particles"])},
        schedule=Schedule(config.batch_size, config.updates_per_call),
        table=TableSpec.offline(config),
    )


def main(steps: int = 1000) -> Result:
    dataset = write_demonstrations(Point(), "point.npz", episodes=30, noise=0.1)
    return train(
        make_ensemble, Point, dataset=dataset, steps=steps, hidden_sizes=(16,), batch_size=64, learning_rate=5e-3
    )


if __name__ == "__main__":
    print(main())
