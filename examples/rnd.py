"""Random network distillation (Burda et al., 2019): PPO is paid for states that a predictor has not yet learned.

The task is a lock that opens after the right action in each of its cells. A wrong one ends the episode with a small
prize, so PPO by itself settles for that.
"""

import dataclasses
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from troupe.agents import Agent, ppo
from troupe.configs import setting
from troupe.environments import EnvironmentSpec, Nest
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective, Prepared
from troupe.networks import Network, linear_head, torso


class Lock(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, cells: int = 14) -> None:
        self.cells, self.observation_space = cells, gymnasium.spaces.Discrete(cells + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        self.cell = 0
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if action != self.cell % 2:
            return 0, 0.01, True, False, {}
        self.cell += 1
        return self.cell, float(self.cell == self.cells), self.cell == self.cells, False, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RNDConfig(ppo.PPOConfig):
    curiosity: float = setting(0.05, "Mean bonus of a step at the start; it fades over the run.", at_least=0)


def make_rnd(config: RNDConfig, spec: EnvironmentSpec) -> Agent:
    embed = Network(lambda seen: linear_head(torso(seen, spec, config), 16), spec.blank_observation(1))

    def surprise(params: Any, observation: Nest) -> jax.Array:
        """[B, T]. No objective trains the group `random`."""
        predicted, wanted = (jax.vmap(embed, (None, 0))(params[name], observation) for name in ("predictor", "random"))
        return jnp.square(predicted - wanted).mean(axis=-1)

    def add_bonus(step: LossInputs, config: RNDConfig, networks: Any) -> Prepared:
        errors = surprise(step.params, step.batch.next_observation)
        bonus = config.curiosity * (1 - step.progress) * errors / (step.mean(errors) + 1e-12)
        return Prepared(step.batch._replace(reward=step.batch.reward + bonus), metrics={"bonus": bonus.mean()})

    def distillation_loss(step: LossInputs, config: RNDConfig, networks: Any) -> Loss:
        return Loss(surprise(step.params, step.batch.next_observation).mean())

    return ppo.make_ppo(config, spec).extend(
        groups={"predictor": Group(embed.init), "random": Group(embed.init)},
        objectives={"distillation": Objective(distillation_loss, ["predictor"])},
        prepare=add_bonus,
    )


def main(steps: int = 8000, curiosity: float = 0.05, seed: int = 0) -> Result:
    settings = {"num_envs": 16, "sequence_length": 16, "epochs": 4, "minibatches": 2, "learning_rate": 3e-3}
    return train(make_rnd, Lock, steps=steps, curiosity=curiosity, seed=seed, hidden_sizes=(32,), **settings)


if __name__ == "__main__":
    print(main())
