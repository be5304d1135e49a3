"""PPO under a limit on cost, which the environment reports in its `info`: here the mean squared action.

A Lagrange multiplier prices the cost into the reward, and rises while the limit is broken. Such training
swings around the limit, so the best parameters that kept it are set aside, and evaluation uses those.
Until the limit is first kept, there are none: evaluation uses the latest parameters, and no `best_cost` is logged.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from point import Point

from troupe.actors import PolicyInputs
from troupe.agents import Agent, ppo
from troupe.configs import setting
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group, Loss, LossInputs, Objective, Prepared, Ratio
from troupe.networks import Statistics

NO_BEST_YET = -1e6  # the best reward until the limit is first kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConstrainedConfig(ppo.PPOConfig):
    cost_limit: float = setting(0.15, "The highest allowed mean cost of a step.", above=0)


class CostlyPoint(Point):
    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"cost": np.square(action).mean()}


def choose(condition: jax.Array, one: Any, other: Any) -> Any:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), one, other)


def policy_groups(groups: Any) -> dict[str, Any]:
    """The network, and with `normalize_observations` the statistics that it acts on."""
    return {name: groups[name] for name in ("network", "statistics") if name in groups}


def prepare(step: LossInputs, config: ConstrainedConfig, networks: Any) -> Prepared:
    batch, best, costs = step.batch, step.params["best"], step.batch.info["cost"]
    reward, cost = (step.mean(batch.reward), step.mean(costs))  # on-policy, so these measure the current network
    is_better = (cost <= config.cost_limit) & (reward > best["reward"])
    best = choose(is_better, {**policy_groups(step.params), "reward": reward, "cost": cost}, best)
    priced = batch._replace(reward=batch.reward - step.params["multiplier"] * costs)
    has_best = best["reward"] > NO_BEST_YET  # A ratio whose denominator is 0 is left out of the log.
    metrics = {"cost": cost} | {f"best_{name}": Ratio(has_best * best[name], has_best) for name in ("reward", "cost")}
    return Prepared(priced, {"best": best}, metrics)


def multiplier_loss(step: LossInputs, config: ConstrainedConfig, networks: Any) -> Loss:
    multiplier = step.params["multiplier"]
    return Loss(multiplier * (config.cost_limit - step.batch.info["cost"].mean()), {"value": multiplier})


def make_constrained_ppo(config: ConstrainedConfig, spec: EnvironmentSpec) -> Agent:
    base = ppo.make_ppo(config, spec)

    def act(step: PolicyInputs, config: ConstrainedConfig, networks: Any) -> Any:
        if step.evaluating:
            best = step.params["best"]
            chosen = choose(best["reward"] > NO_BEST_YET, policy_groups(best), policy_groups(step.params))
            seen = step.observation
            if latest := step.params.get("statistics"):  # These have normalised it, and the best network had others.
                seen = chosen["statistics"].normalize(latest.mean + latest.std * seen)
            step = dataclasses.replace(step, params={**step.params, **chosen}, observation=seen)
        return base.policy.act(step, config, networks)

    def no_best(key: jax.Array) -> dict[str, Any]:
        statistics = {"statistics": Statistics.start(spec.observation.shape)} if config.normalize_observations else {}
        return {"network": base.groups["network"].init(key), **statistics, "reward": NO_BEST_YET, "cost": 0.0}

    groups = {
        "multiplier": Group(lambda _: jnp.zeros(()), optimizer=optax.sgd(0.02), project=jax.nn.relu),
        "best": Group(no_best),
    }
    agent = base.extend(
        groups=groups, objectives={"multiplier": Objective(multiplier_loss, ["multiplier"])}, prepare=prepare
    )
    return dataclasses.replace(agent, policy=dataclasses.replace(base.policy, act=act, groups=["network", "best"]))


def main(steps: int = 30_000) -> Result:
    settings = {"num_envs": 16, "sequence_length": 20, "minibatches": 2, "discount": 0.9, "learning_rate": 2e-3}
    return train(
        make_constrained_ppo, CostlyPoint, info=["cost"], steps=steps, hidden_sizes=(32,), initial_scale=0.5, **settings
    )


if __name__ == "__main__":
    print(main())
