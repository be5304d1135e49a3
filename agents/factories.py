"""Makes the `Agent` of a name for one environment, with all its add-ons."""

import functools
import importlib
from typing import Any

from ..configs.add_ons import find_add_on
from ..configs.agent import AgentConfig
from ..configs.catalog import ANY, ANY_BOUNDED, BOUNDED, BUILT_IN, DISCRETE, EITHER
from ..environments.specs.spaces import describe, flatten
from ..environments.specs.spec import EnvironmentSpec
from ..learners.checks import check_signature, check_signatures
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from .addons.normalization import with_normalized_observations
from .addons.random_shifts import with_random_shifts
from .addons.resets import with_resets
from .addons.reward_size import with_rewards_of_one_size
from .addons.shared_torso import with_shared_torso
from .agent import Agent

# Each of these reads its own flag. They come after those of `--add`, which therefore see normalised observations.
_WITH_OWN_FLAGS = (with_resets, with_random_shifts, with_normalized_observations)


def make_agent(name: str, config: AgentConfig, spec: EnvironmentSpec, source: str) -> Agent:
    """Makes the agent, and applies its add-ons. `source` names the environment or dataset, for errors."""
    if name in BUILT_IN:
        _check_actions(name, spec, source)
        factory = getattr(importlib.import_module(f".{name}", __package__), f"make_{name}")
    else:
        factory = resolve(name)
    agent = with_shared_torso(functools.partial(_checked, f"agent {name}", factory), config, spec, name)
    agent = with_rewards_of_one_size(agent, spec)  # so that the add-ons below see rewards as the environment gave them
    for reference in config.add:
        add_on = find_add_on(reference)
        agent = _checked(f"add-on {reference}", add_on.function, agent, add_on.settings_in(config), spec)
    for apply in _WITH_OWN_FLAGS:
        agent = apply(agent, spec)
    return agent.with_schedule(needs_priorities=False) if getattr(config, "prioritized", None) == "auto" else agent


def _checked(title: str, function: Any, *arguments: Any) -> Agent:
    agent = function(*arguments)
    if not isinstance(agent, Agent):
        raise TroupeError(f"{title} returned {type(agent).__name__}, not a troupe.agents.Agent.")
    check_signatures(agent)
    check_signature(agent.policy.act, "the policy's act")
    if unknown := sorted(set(agent.policy.groups) - set(agent.groups)):
        hint = suggestion(unknown[0], agent.groups)
        raise TroupeError(f"the policy asks for '{unknown[0]}', which is no group.{hint}")
    return agent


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
        if fits[each.actions] and (each.learns == "offline") == is_offline and not each.learns.startswith("by ")
    )
    raise TroupeError(
        f"{entry.title} needs {needed} actions, but the action of {source} is {describe(spec.action)}. "
        f"Try {', '.join(others) + ' or ' if others else ''}{last}."
    )
