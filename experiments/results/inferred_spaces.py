"""Lets a policy that was trained on a dataset alone act in an environment.

Such a run has inferred its spaces from the data: observations have no bounds, and actions have the range that
occurred. The policy keeps those spaces, and its observations and actions are converted from and to the environment's.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...actors.policy import Decision, PolicyInputs, as_decision
from ...agents.building.plan import Plan
from ...environments.specs.spaces import MASK, Space, by_path, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError

_SLACK = 1e-4  # as for the actions of a dataset that is checked against an environment


def may_be_inferred(spec: EnvironmentSpec) -> bool:
    """Whether no part of the observation has bounds or categories, which only an environment could have declared."""
    parts = by_path(spec.declared().observation, "observation")
    return all(
        space.is_continuous and (space.dtype == np.uint8 or not np.isfinite([space.low, space.high]).any())
        for path, space in parts.items()
        if not f"{path}/".startswith(f"observation/{MASK}/")
    )


def check_covers(
    environment: EnvironmentSpec, inferred: EnvironmentSpec, name: str, within_bounds: bool = True
) -> None:
    """Refuses an environment unless it has the parts of the data, and with `within_bounds` allows all its actions."""
    theirs, ours = (
        by_path(spec.declared().observation, "observation") | by_path(spec.action, "action")
        for spec in (environment, inferred)
    )
    for path in ours | theirs:
        own, other = ours.get(path), theirs.get(path)
        if own is None or other is None or not _fits(path, own, other, environment.has_mask, within_bounds):
            raise TroupeError(
                f"the environment does not fit the run: {path} is {own or 'missing'} in the run's dataset, but "
                f"{other or 'missing'} in {name}. If the data came from it, train with --env, which gives the run "
                "the environment's spaces."
            )


def acting_in(environment: EnvironmentSpec, plan: Plan) -> Plan:
    """Returns a plan with the environment's spec, whose policy takes the same actions as before."""
    inferred, policy = plan.spec, plan.agent.policy

    def observe(own: Space, other: Space, seen: Any) -> Any:
        raw = seen if other.is_continuous else seen + other.low.astype(np.int32)
        return own.observe(raw.reshape(len(raw), *own.shape), jnp)

    def convert(own: Space, other: Space, action: Any) -> Any:
        raw = own.to_raw_action(jnp.asarray(action), jnp)
        return other.from_raw_action(raw.reshape(len(raw), *other.shape), jnp)

    def act(step: PolicyInputs, config: Any, networks: Any) -> Decision:
        observation = map_spaces(observe, inferred.observation, environment.observation, step.observation)
        decision = as_decision(policy.act(dataclasses.replace(step, observation=observation), config, networks))
        return decision._replace(action=map_spaces(convert, inferred.action, environment.action, decision.action))

    agent = dataclasses.replace(plan.agent, policy=dataclasses.replace(policy, act=act))
    return plan.with_agent(agent, environment)


def _fits(path: str, own: Space, other: Space, has_mask: bool, within_bounds: bool) -> bool:
    if own.shape != other.shape and not own.size == other.size == 1:
        return False
    if path.startswith("observation"):
        return own.observed_dtype != np.uint8 or other.dtype == np.uint8
    if own.is_continuous != other.is_continuous:
        return False
    if has_mask and not own.is_continuous:  # the mask has an entry for each of the environment's choices
        return bool(np.all(own.low == other.low) and np.all(own.high == other.high))
    if own.is_continuous and not within_bounds:
        return True
    slack = _SLACK * (1 + np.maximum(abs(own.low), abs(own.high))) if own.is_continuous else 0
    return bool(np.all(own.low + slack >= other.low) and np.all(own.high - slack <= other.high))
