"""From an agent's name to the `Agent` for one environment."""

import dataclasses
import importlib
from collections.abc import Callable

from ..configs.agent import ActorCriticConfig, AgentConfig
from ..configs.catalog import ANY, BOUNDED, BUILT_IN, DISCRETE, EITHER
from ..configs.settings import settings_of
from ..environments.spaces import describe
from ..environments.spec import EnvironmentSpec
from ..learners import Group
from ..networks.statistics import observation_statistics
from ..runtime.errors import TroupeError, suggestion, warn
from ..runtime.references import resolve
from .agent import Agent
from .normalization import STATISTICS, normalizing_act, normalizing_prepare


def make_agent(name: str, config: AgentConfig, spec: EnvironmentSpec, source: str) -> Agent:
    """`source` names the environment or dataset, for errors."""
    if name in BUILT_IN:
        _check_actions(name, spec, source)
        factory = getattr(importlib.import_module(f".{name}", __package__), f"make_{name}")
    else:
        factory = resolve(name)
    agent = factory(config, spec)
    if not isinstance(agent, Agent):
        raise TroupeError(f"agent {name} returned {type(agent).__name__}, not a troupe.agents.Agent.")
    if unknown := sorted(set(agent.policy.groups) - set(agent.groups)):
        hint = suggestion(unknown[0], agent.groups)
        raise TroupeError(f"the policy asks for '{unknown[0]}', which is no group.{hint}")
    if config.per_pixel_statistics and not config.normalize_observations:
        raise TroupeError("per_pixel_statistics extends normalize_observations, which is off. Set both, or neither.")
    if config.normalize_observations and not _normalizes_by_itself(agent, factory, config, spec):
        return _with_normalized_observations(agent, spec, config.per_pixel_statistics)
    return agent


def _with_normalized_observations(agent: Agent, spec: EnvironmentSpec, pixels: bool) -> Agent:
    """The agent with the statistics in front of its policy, and of its `prepare` step, losses and targets."""
    policy, schedule = agent.policy, agent.schedule
    return dataclasses.replace(
        agent,
        groups={**agent.groups, STATISTICS: Group(lambda _: observation_statistics(spec, pixels))},
        policy=dataclasses.replace(policy, act=normalizing_act(policy.act), groups=[*policy.groups, STATISTICS]),
        schedule=dataclasses.replace(schedule, prepare=normalizing_prepare(schedule.prepare)),
    )


def _is_shared(name: str, config: AgentConfig) -> bool:
    """Whether a field is the one that all agents have, and not an agent's own of the same name."""
    return settings_of(type(config))[name].metadata == settings_of(AgentConfig)[name].metadata


def _normalizes_by_itself(
    agent: Agent, factory: Callable[..., Agent], config: AgentConfig, spec: EnvironmentSpec
) -> bool:
    """Whether the agent has statistics of its own for `normalize_observations`, or its own meaning for that name."""
    if isinstance(config, ActorCriticConfig):  # its own policy and `prepare` step read this field
        if STATISTICS not in agent.groups:
            warn(
                "this agent ignores normalize_observations. An actor-critic gets it by building on make_ppo or its kin."
            )
        return True
    plain = factory(dataclasses.replace(config, normalize_observations=False), spec)
    if not _is_shared("normalize_observations", config) or plain.groups.keys() != agent.groups.keys():
        return True
    if STATISTICS in agent.groups:
        raise TroupeError(
            f"normalize_observations needs the name '{STATISTICS}' for its group. Rename the agent's own."
        )
    return False


def _check_actions(name: str, spec: EnvironmentSpec, source: str) -> None:
    fits = {DISCRETE: spec.is_discrete, BOUNDED: spec.is_bounded_box, ANY: True}
    fits[EITHER] = fits[DISCRETE] or fits[BOUNDED]
    entry = BUILT_IN[name]
    if fits[entry.actions]:
        return
    is_offline = entry.learns == "offline"
    *others, last = (
        key for key, each in BUILT_IN.items() if fits[each.actions] and (each.learns == "offline") == is_offline
    )
    raise TroupeError(
        f"{entry.title} needs {entry.actions} actions, but the action of {source} is {describe(spec.action)}. "
        f"Try {', '.join(others) + ' or ' if others else ''}{last}."
    )
