"""`normalize_rewards` divides rewards by their running size, for the agents that do not scale by returns.

Replay keeps the rewards as they came, and each batch is scaled when it is drawn, so all its targets have one scale.
Nothing is subtracted, since that would change a task whose episodes terminate.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...actors import Decision, Ply, PolicyInputs
from ...actors.policy import as_decision
from ...configs.agent import ActorCriticConfig, RewardConfig
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, LossInputs, Prepared
from ...learners.gradients import sum_over_devices
from ...learners.recipe import AddedPrepare
from ...networks.heads import FORBIDDEN
from ...networks.statistics import OUTLIER, typical_size
from ...runtime.errors import TroupeError
from ...runtime.fixed_loops import change_if
from ..agent import Agent

REWARD_SIZE = "reward_size"
_LARGEST_SCALED_REWARD = 100.0
_LONGEST_HORIZON = 200.0  # which a discount of 1 gets


class RewardSize(NamedTuple):
    """Describes the rewards so far. Zeros are left out of their size, so a sparse reward keeps one scale throughout."""

    steps: jax.Array
    rewarded_steps: jax.Array
    rewarded_steps_that_go_on: jax.Array
    mean_square: jax.Array  # of the rewards that are not 0
    scale: jax.Array

    @classmethod
    def start(cls) -> "RewardSize":
        return cls(*jnp.array([0.0, 0.0, 0.0, 0.0, 1.0]))

    def update(self, reward: jax.Array, goes_on: jax.Array, discount: float, axis_name: str | None) -> "RewardSize":
        """Takes in a batch from all devices.

        The scale is the size of a return that starts with a reward, if the later rewards have random signs. That is
        the size of one reward if they are sparse, and about seven times as much if every step pays and γ is 0.99.
        """
        limit = OUTLIER * change_if(
            self.mean_square == 0, lambda _: typical_size(reward.ravel()), self.mean_square**0.5
        )
        is_paid, squares = reward != 0, jnp.square(jnp.clip(reward, -limit, limit))
        sums = jnp.stack([jnp.ones_like(reward), is_paid, is_paid & goes_on, squares]).reshape(4, -1).sum(axis=1)
        steps, paid, going_on, square_sum = sum_over_devices(sums, axis_name) if axis_name else sums
        counts = self.steps + steps, self.rewarded_steps + paid, self.rewarded_steps_that_go_on + going_on
        mean_square = self.mean_square + (square_sum - paid * self.mean_square) / jnp.maximum(counts[1], 1)
        horizon = 1 / jnp.maximum(1 - discount**2, 1 / _LONGEST_HORIZON)
        scale = jnp.sqrt(mean_square * (1 + (horizon - 1) * counts[2] / counts[0]))
        return RewardSize(*counts, mean_square, jnp.where(scale > 0, scale, 1.0))

    def scaled(self, reward: jax.Array) -> jax.Array:
        return jnp.clip(reward / self.scale, -_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD)


def with_rewards_of_one_size(agent: Agent, spec: EnvironmentSpec) -> Agent:
    """Scales rewards after the `prepare` steps that were added with `extend`, so that their bonuses are scaled too."""
    scales_by_returns = isinstance(agent.config, ActorCriticConfig) and "returns" in agent.groups
    if scales_by_returns or not (isinstance(agent.config, RewardConfig) and agent.config.normalize_rewards):
        return agent
    if REWARD_SIZE in agent.groups:
        raise TroupeError(f"normalize_rewards needs the name '{REWARD_SIZE}' for its group. Rename the other.")
    steps, policy = agent.schedule.prepare, agent.policy
    added = list(itertools.takewhile(lambda each: isinstance(each, AddedPrepare), steps))
    agent = agent.extend(groups={REWARD_SIZE: Group(lambda _: RewardSize.start())})
    return dataclasses.replace(
        agent.with_schedule(prepare=[*added, divide_by_size, *steps[len(added) :]]),
        policy=dataclasses.replace(
            policy, act=functools.partial(_act, policy.act), groups=[*policy.groups, REWARD_SIZE]
        ),
    )


def divide_by_size(step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
    reward = step.batch.reward
    size = step.params[REWARD_SIZE].update(reward, step.batch.discount != 0, config.discount, step.axis_name)
    batch, batches = step.batch._replace(reward=size.scaled(reward)), step.batches
    batches = {name: each._replace(reward=size.scaled(each.reward)) for name, each in batches.items()}
    is_clipped = jnp.abs(batch.reward) == _LARGEST_SCALED_REWARD
    metrics = {"reward_scale": size.scale, "reward_clipped_share": is_clipped.mean()}
    return Prepared(batch, {REWARD_SIZE: size}, metrics, batches=batches)


def _act(act: Callable[..., Any], step: PolicyInputs, config: Any, networks: Any) -> Decision:
    """The agent's own policy works in scaled rewards, also in a search. Its values are converted on their way out."""
    params = dict(step.params)
    size = params.pop(REWARD_SIZE)

    def scaled(ply: Ply) -> Ply:
        return ply._replace(reward=size.scaled(ply.reward))

    own = dataclasses.replace(step, params=params, planning=step.planning and step.planning.changing(scaled))
    decision = as_decision(act(own, config, networks))
    if not (step.explaining and isinstance(extras := decision.extras, dict)):
        return decision
    values = {name: extras[name] for name in ("value", "action_values") if name in extras}
    values = {name: jnp.where(each > FORBIDDEN, size.scale * each, each) for name, each in values.items()}
    return decision._replace(extras=extras | values)
