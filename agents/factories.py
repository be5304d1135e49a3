"""From an agent's name to the `Agent` for one environment."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

from ..configs.agent import ActorCriticConfig, AgentConfig, OffPolicyConfig, PolicyAndCriticConfig
from ..configs.catalog import ANY, ANY_BOUNDED, BOUNDED, BUILT_IN, DISCRETE, EITHER
from ..environments.specs.spaces import describe, flatten
from ..environments.specs.spec import EnvironmentSpec
from ..learners import Group
from ..networks.statistics import observation_statistics
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from .addons.normalization import STATISTICS, normalizing_act, normalizing_prepare
from .addons.random_shifts import shifting_prepare
from .addons.shared_torso import with_shared_torso
from .agent import Agent


def make_agent(name: str, config: AgentConfig, spec: EnvironmentSpec, source: str) -> Agent:
    """`source` names the environment or dataset, for errors."""
    if name in BUILT_IN:
        _check_actions(name, spec, source)
        factory = getattr(importlib.import_module(f".{name}", __package__), f"make_{name}")
    else:
        factory = resolve(name)
    make = functools.partial(_checked, factory, name)
    if isinstance(config, PolicyAndCriticConfig) and (config.share_torso or config.core != "none"):
        agent = with_shared_torso(make, config, spec, name)
    else:
        agent = make(config, spec)
    if config.per_pixel_statistics and not config.normalize_observations:
        raise TroupeError("per_pixel_statistics extends normalize_observations, which is off. Set both, or neither.")
    if isinstance(config, OffPolicyConfig) and config.random_shift:
        if not spec.has_images:
            raise TroupeError(f"random_shift moves images, and the observation of {source} has no image.")
        agent = agent.extend(prepare=shifting_prepare(spec, config.random_shift))
    normalizes_by_itself = isinstance(agent.config, ActorCriticConfig) and STATISTICS in agent.groups
    if config.normalize_observations and not normalizes_by_itself:
        return _with_normalized_observations(agent, spec, config.per_pixel_statistics)
    return agent


def _checked(factory: Callable[..., object], name: str, config: AgentConfig, spec: EnvironmentSpec) -> Agent:
    agent = factory(config, spec)
    if not isinstance(agent, Agent):
        raise TroupeError(f"agent {name} returned {type(agent).__name__}, not a troupe.agents.Agent.")
    if unknown := sorted(set(agent.policy.groups) - set(agent.groups)):
        hint = suggestion(unknown[0], agent.groups)
        raise TroupeError(f"the policy asks for '{unknown[0]}', which is no group.{hint}")
    return agent


def _with_normalized_observations(agent: Agent, spec: EnvironmentSpec, pixels: bool) -> Agent:
    """The agent with the statistics in front of its policy, and of its `prepare` step, losses and targets."""
    if STATISTICS in agent.groups:
        raise TroupeError(
            f"normalize_observations needs the name '{STATISTICS}' for its group. Rename the agent's own."
        )
    policy, schedule = agent.policy, agent.schedule
    return dataclasses.replace(
        agent,
        groups={**agent.groups, STATISTICS: Group(lambda _: observation_statistics(spec, pixels))},
        policy=dataclasses.replace(policy, act=normalizing_act(policy.act), groups=[*policy.groups, STATISTICS]),
        schedule=dataclasses.replace(schedule, prepare=normalizing_prepare(schedule.prepare)),
    )


def _check_actions(name: str, spec: EnvironmentSpec, source: str) -> None:
    fits = {DISCRETE: spec.is_discrete, BOUNDED: spec.is_bounded_box, ANY: True}
    fits[EITHER] = fits[DISCRETE] or fits[BOUNDED]
    fits[ANY_BOUNDED] = all(each.is_bounded or not each.is_continuous for each in flatten(spec.action, spec.action))
    entry = BUILT_IN[name]
    if fits[entry.actions]:
        return
    needed = "bounded" if entry.actions == ANY_BOUNDED else entry.actions
    is_offline = entry.learns == "offline"
    *others, last = (
        key
        for key, each in BUILT_IN.items()
        if fits[each.actions] and (each.learns == "offline") == is_offline and each.learns != "by search"
    )
    raise TroupeError(
        f"{entry.title} needs {needed} actions, but the action of {source} is {describe(spec.action)}. "
        f"Try {', '.join(others) + ' or ' if others else ''}{last}."
    )
