"""Divides a game's agents into teams. The agents of a team share their parameters."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence

from ...runtime.errors import TroupeError, suggestion
from ..specs.spec import EnvironmentSpec

Teams = dict[str, tuple[str, ...]]


def find_teams(specs: Mapping[str, EnvironmentSpec], patterns: Mapping[str, Sequence[str]]) -> Teams:
    """Returns the teams that `patterns` describe. Without any, agents with equal spaces are a team."""
    teams = _matched(list(specs), patterns) if patterns else _by_spaces(specs)
    for team, (first, *others) in teams.items():
        for other in others:
            if difference := specs[first].difference(specs[other], first, other):
                raise TroupeError(f"team {team} shares one network, but {difference}. Put them in different teams.")
    return teams


def learning_teams(teams: Teams, fixed: Collection[str]) -> tuple[str, ...]:
    if unknown := [name for name in fixed if name not in teams]:
        raise TroupeError(f"fixed_teams: there is no team '{unknown[0]}'. The teams are {describe_teams(teams)}.")
    if not (learning := tuple(name for name in teams if name not in fixed)):
        raise TroupeError("fixed_teams leaves no team to learn. To have part of a team learn, split it in --teams.")
    return learning


def describe_teams(teams: Mapping[str, Sequence[str]]) -> str:
    return ", ".join(f"{name} ({' '.join(agents[:4])}{' ...' * (len(agents) > 4)})" for name, agents in teams.items())


def _matched(agents: list[str], patterns: Mapping[str, Sequence[str]]) -> Teams:
    teams: Teams = {}
    for team, own in patterns.items():
        if not re.fullmatch(r"[\w-]+", team) or not own:
            raise TroupeError(f"teams: '{team}' needs a name of letters, digits, _ and -, and a pattern of agents.")
        for pattern in own:
            if not any(_matches(agent, pattern) for agent in agents):
                hint = suggestion(pattern, agents)
                raise TroupeError(f"teams: the pattern '{pattern}' of {team} matches no agent.{hint}")
        teams[team] = tuple(agent for agent in agents if any(_matches(agent, pattern) for pattern in own))
    for agent in agents:
        if len(found := [team for team in teams if agent in teams[team]]) != 1:
            where = f"both {found[0]} and {found[1]}" if found else "no team"
            raise TroupeError(f"teams: {agent} is in {where}. Each agent must be in one.")
    return teams


def _matches(agent: str, pattern: str) -> bool:
    return agent == pattern or fnmatch.fnmatchcase(agent, pattern)


def _by_spaces(specs: Mapping[str, EnvironmentSpec]) -> Teams:
    """Names each team after its first agent, without the number unless two teams would then share a name."""
    alike: dict[str, list[str]] = {}
    for agent, spec in specs.items():
        first = next((each for each in alike if not specs[each].difference(spec, "", "")), agent)
        alike.setdefault(first, []).append(agent)
    whole = [re.sub(r"[^\w-]", "_", first) for first in alike]
    short = [re.sub(r"[_-]?\d+$", "", name) or "team" for name in whole]
    names = [one if short.count(one) == 1 else other for one, other in zip(short, whole, strict=True)]
    return dict(zip(names, map(tuple, alike.values()), strict=True))
