"""From an agent's name to the `Agent` for one environment."""

import importlib

from ..configs.agent import AgentConfig
from ..configs.catalog import ANY, BOUNDED, BUILT_IN, DISCRETE, EITHER
from ..environments.spaces import EnvironmentSpec, describe
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from .agent import Agent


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
    return agent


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
