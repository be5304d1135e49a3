"""Random network distillation pays an agent for reaching observations that it has seldom seen (Burda et al., 2018).

A predictor learns to match a fixed, random network on what the agent sees, so its error is large where that is new.
The error is added to the reward. The paper gives it a value head of its own, but then it could not suit every agent.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ...configs import OnlineConfig, setting
from ...configs.agent import NetworkConfig
from ...environments import EnvironmentSpec
from ...learners import Group, Loss, LossInputs, Objective, Prepared
from ...networks import Network, Statistics, linear_head, torso
from ...networks.statistics import normalize_observation, observation_statistics, update_observation_statistics
from ...runtime import TroupeError
from ..agent import Agent


@dataclass(frozen=True)
class RNDSettings:
    scale: float = setting(0.1, "Bonus for an observation whose error is of the usual size so far.", at_least=0)
    learning_rate: float = setting(1e-3, "The predictor's peak learning rate.", above=0)
    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of both networks' layers.", at_least=1, at_most=2**20)
    outputs: int = setting(32, "Numbers that the predictor must match.", at_least=1, at_most=2**20, fixed=True)


def rnd(agent: Agent, settings: RNDSettings, spec: EnvironmentSpec) -> Agent:
    """Adds the bonus to the agent's rewards, and an objective that trains the predictor."""
    if not isinstance(config := agent.config, OnlineConfig):
        raise TroupeError(
            "rnd rewards exploration, and this agent does not learn from rewards online. Leave out --add rnd."
        )
    layers = NetworkConfig(
        hidden_sizes=settings.hidden_sizes, image_torso=config.image_torso, policy_keys=config.policy_keys
    )
    network = Network(lambda seen: linear_head(torso(seen, spec, layers), settings.outputs), spec.blank_observation(1))

    def errors(params: Any, batch: Any) -> jax.Array:
        """Returns the predictor's squared error on each next observation, in the shape of the rewards."""
        shape = batch.reward.shape
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(shape) :]), batch.next_observation)
        seen = normalize_observation(params["rnd_observations"], rows)  # A random network cannot adapt to their scale.
        difference = network(params["rnd_predictor"], seen) - network(params["rnd_target"], seen)
        return jnp.square(difference).mean(axis=-1).reshape(shape)

    def add_bonus(step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
        raw, axis, seen = step.raw_batch, step.axis_name, step.params["rnd_observations"]
        new = {"rnd_observations": update_observation_statistics(seen, raw.next_observation, axis)}
        error = errors({**step.params, **new}, raw)
        usual = new["rnd_errors"] = step.params["rnd_errors"].update(error, axis)
        bonus = settings.scale * error * jax.lax.rsqrt(usual.variance + usual.mean**2 + 1e-16)
        return Prepared(step.batch._replace(reward=step.batch.reward + bonus), new, {"rnd/bonus": bonus.mean()})

    def predictor_loss(step: LossInputs[Any], config: Any, networks: Any) -> Loss:
        return Loss(errors(step.params, step.raw_batch).mean())

    return agent.extend(
        groups={
            "rnd_predictor": Group(network.init, learning_rate=settings.learning_rate),
            "rnd_target": Group(network.init),
            "rnd_observations": Group(lambda _: observation_statistics(spec, pixels=True)),
            "rnd_errors": Group(lambda _: Statistics.start()),
        },
        objectives={"rnd": Objective(predictor_loss, ["rnd_predictor"])},
        prepare=add_bonus,
    )
