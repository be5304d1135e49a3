"""A game of several agents is one environment, whose observation and action hold a part for each agent.

So loops, replay and checkpoints need not know of the agents. `troupe.agents.teams` separates their parts again.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# The keys of a game's observation. The last two are there only if the run needs them.
AGENTS, STATUS, REWARDS, WORLD_STATE, PLANNING_STATE = "agents", "status", "rewards", "world_state", "planning_state"


class Status(enum.IntEnum):
    """Says whether an agent is to act, or how its episode has just ended."""

    WAITS = 0  # it waits for its turn or to join, or it ended at an earlier step
    ACTS = 1
    TERMINATED = 2  # by the step that led here
    TRUNCATED = 3


@dataclass(frozen=True)
class Game:
    """Describes a game's agents and teams. Arrays with an entry for each agent are in the order of `agents`."""

    agents: tuple[str, ...]
    takes_turns: bool
    teams: Mapping[str, tuple[str, ...]]
    scored: tuple[str, ...]  # the teams that learn
    masks: Mapping[str, str]  # each agent's `EnvironmentSpec.masks`
    may_wait: bool = False  # the agents move at the same time, but one may sit out some steps and then act again

    def places(self, agents: tuple[str, ...]) -> np.ndarray:
        return np.array([self.agents.index(agent) for agent in agents])

    def team_returns(self, returns: np.ndarray) -> dict[str, float]:
        return {team: float(returns[self.places(agents)].mean()) for team, agents in self.teams.items()}

    @property
    def score_weights(self) -> np.ndarray:
        """The game's one reward is the mean over the teams that learn, of the mean over their agents."""
        weights = np.zeros(len(self.agents))
        for team in self.scored:
            weights[self.places(self.teams[team])] = 1 / len(self.teams[team]) / len(self.scored)
        return weights

    def to_json(self) -> dict[str, Any]:
        teams = [[name, list(agents)] for name, agents in self.teams.items()]  # a list, since their order matters
        lists = {"agents": list(self.agents), "teams": teams, "scored": list(self.scored)}
        return lists | {"takes_turns": self.takes_turns, "masks": dict(self.masks), "may_wait": self.may_wait}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Game":
        teams = {name: tuple(agents) for name, agents in data["teams"]}
        agents, scored = tuple(data["agents"]), tuple(data["scored"])
        return cls(agents, data["takes_turns"], teams, scored, data["masks"], data.get("may_wait", False))
