"""PPO with one more head on its policy's torso, which predicts how the action will change the observation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from point import Point

from troupe.agents import Agent, ppo
from troupe.agents.actor_critic import ActorCriticNetworks
from troupe.configs import setting
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective
from troupe.networks import Network, linear_head


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuxiliaryConfig(ppo.PPOConfig):
    prediction_cost: float = setting(1.0, "Weight of the prediction loss.", at_least=0)


def make_auxiliary_ppo(config: AuxiliaryConfig, spec: EnvironmentSpec) -> Agent:
    base = ppo.make_ppo(config, spec)

    def predict(features: jax.Array, action: jax.Array) -> jax.Array:
        return linear_head(jnp.concatenate([features, jnp.clip(action, -1, 1)], axis=-1), spec.observation.size)

    head = Network(predict, base.networks.network.blank_features(), spec.blank_action(1, 1))

    def prediction_loss(step: LossInputs, config: Any, networks: ActorCriticNetworks) -> Loss:
        batch = step.batch
        change = head(step.params["head"], networks.features(step.params["network"], batch), batch.action)
        error = jnp.square(batch.observation + change - batch.next_observation).mean()
        return Loss(config.prediction_cost * error, {"error": error})

    # The objective names PPO's own group too, so its gradient is added to PPO's, and shapes the torso.
    return base.extend(
        groups={"head": Group(head.init)}, objectives={"prediction": Objective(prediction_loss, ["head", "network"])}
    )


def main(steps: int = 20_000) -> Result:
    settings = {"num_envs": 16, "sequence_length": 20, "minibatches": 2, "discount": 0.9, "learning_rate": 2e-3}
    return train(make_auxiliary_ppo, Point, steps=steps, hidden_sizes=(32,), initial_scale=0.5, **settings)


if __name__ == "__main__":
    print(main())
