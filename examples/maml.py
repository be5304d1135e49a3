"""Cloning that learns to learn: one gradient step on a few shown actions, inside the loss (Finn et al., 2017).

Each episode has a hidden goal, and shows what the expert would do at five positions.
"""

from dataclasses import dataclass
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from point import Point, write_demonstrations

from troupe.actors import Policy
from troupe.agents import Agent
from troupe.configs import OfflineConfig, setting
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective, Schedule
from troupe.networks import Network
from troupe.replay import TableSpec


class HiddenGoal(Point):
    observation_space = Dict(
        position=Box(-5.0, 5.0, (2,)), shown=Box(-1.0, 1.0, (5, 2)), answers=Box(-1.0, 1.0, (5, 2))
    )

    def observe(self) -> Any:
        if self.time == 0:
            self.goal, self.shown = (
                self.np_random.uniform(-1, 1, 2),
                np.float32(self.np_random.uniform(-1, 1, (5, 2))),
            )
        return {"position": super().observe(), "shown": self.shown, "answers": self.expert(self.shown)}


@dataclass(frozen=True, kw_only=True)
class MAMLConfig(OfflineConfig):
    inner_rate: float = setting(0.2, "Size of the adaptation step.", at_least=0)


def adapted_action(params: Any, observation: Any, config: MAMLConfig, network: Network) -> jax.Array:
    def for_one_task(task: Any) -> jax.Array:
        gradient = jax.grad(lambda params: jnp.square(network(params, task["shown"]) - task["answers"]).mean())(params)
        return network(
            jax.tree.map(lambda weight, slope: weight - config.inner_rate * slope, params, gradient), task["position"]
        )

    return jax.vmap(for_one_task)(observation)


def maml_loss(step: LossInputs, config: MAMLConfig, network: Network) -> Loss:
    params, batch = step.params["policy"], step.batch
    before = jnp.square(network(params, batch.observation["position"]) - batch.action).mean()
    after = jnp.square(adapted_action(params, batch.observation, config, network) - batch.action).mean()
    return Loss(after, {"before_adapting": before})


def make_maml(config: MAMLConfig, spec: EnvironmentSpec) -> Agent:
    network = Network(lambda position: hk.nets.MLP([*config.hidden_sizes, spec.action_size])(position), np.zeros(2))
    return Agent(
        config=config,
        networks=network,
        groups={"policy": Group(network.init)},
        policy=Policy(lambda step, *rest: adapted_action(step.params["policy"], step.observation, *rest), ["policy"]),
        objectives={"policy": Objective(maml_loss, ["policy"])},
        schedule=Schedule(config.batch_size, config.updates_per_call),
        table=TableSpec.offline(config),
    )


def main(steps: int = 1500) -> Result:
    dataset = write_demonstrations(HiddenGoal(), "hidden-goals.npz", episodes=200, noise=0.05)
    return train(
        make_maml, HiddenGoal, dataset=dataset, steps=steps, hidden_sizes=(32,), batch_size=32, learning_rate=5e-3
    )


if __name__ == "__main__":
    print(main())
