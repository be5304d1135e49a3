"""Joins the specs of a game's agents into one, takes that apart again, and checks joint actions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...runtime.errors import TroupeError
from ..specs.game import AGENTS, REWARDS, STATUS, Game, Status
from ..specs.reading import Reading
from ..specs.spaces import Nest, Space, describe, flatten, map_spaces
from ..specs.spec import EnvironmentSpec
from .teams import find_teams, learning_teams

MOST_AGENTS = 256
# A policy is compiled and cannot raise. So a user's function that makes a bad choice has it replaced by one of these.
OUTSIDE_ITS_SPACE, FORBIDDEN_BY_THE_MASK = -1, -2


def joint_spec(
    specs: Mapping[str, EnvironmentSpec], more: Nest, reading: Reading, name: str, *, takes_turns: bool, may_wait: bool
) -> EnvironmentSpec:
    """Returns the game's spec. `more` has the spaces of further parts of its observation. A run keeps its teams."""
    if not 0 < len(specs) <= MOST_AGENTS:
        raise TroupeError(f"{name} has {len(specs):,} agents, and Troupe takes from 1 to {MOST_AGENTS}.")
    if not (game := reading.spec and reading.spec.game):
        teams, masks = find_teams(specs, reading.teams), {agent: spec.masks for agent, spec in specs.items()}
        scored = learning_teams(teams, reading.fixed_teams)
        game = Game(tuple(specs), takes_turns, teams, scored, masks, may_wait and not takes_turns)
    elif (game.agents, game.takes_turns) != (tuple(specs), takes_turns):
        raise TroupeError(
            f"{name} does not fit the run: it has other agents, or they move in another way. Start a new run on it. "
            "This run's policy still opens with load_policy."
        )
    observation = {
        AGENTS: {agent: spec.observation for agent, spec in specs.items()},
        STATUS: Space.of("MultiDiscrete", (len(specs),), np.int32, 0, max(Status)),
        REWARDS: Space.of("Box", (len(specs),), np.float32),
        **more,
    }
    return EnvironmentSpec(observation, {agent: spec.action for agent, spec in specs.items()}, "ignored", game=game)


def spec_of_agent(spec: EnvironmentSpec, agent: str) -> EnvironmentSpec:
    assert spec.game
    masks: Any = spec.game.masks[agent]
    observation, action = spec.observation[AGENTS][agent], spec.action[agent]
    return dataclasses.replace(spec, observation=observation, action=action, masks=masks, game=None)


def with_teams(spec: EnvironmentSpec, patterns: Mapping[str, tuple[str, ...]], fixed: Any = ()) -> EnvironmentSpec:
    """Returns the same game with another run's teams."""
    assert spec.game
    teams = find_teams({agent: spec_of_agent(spec, agent) for agent in spec.game.agents}, patterns)
    game = dataclasses.replace(spec.game, teams=teams, scored=learning_teams(teams, fixed))
    return dataclasses.replace(spec, game=game)


def check_same_game(theirs: EnvironmentSpec, ours: EnvironmentSpec, name: str) -> None:
    """Refuses the run `name` unless it played this game. Its teams, and the states that it reads, may differ."""
    if not (theirs.game and ours.game) or theirs.game.takes_turns != ours.game.takes_turns:
        raise TroupeError(f"{name} was trained on another kind of environment than this run.")
    one, other = (dataclasses.replace(spec, observation=spec.observation[AGENTS]) for spec in (theirs, ours))
    if difference := one.difference(other, name, "this run"):
        raise TroupeError(f"{name} was trained on another game: {difference}.")


def nothing_seen(spaces: Nest) -> Nest:
    """Returns the observation that stands in for an absent agent's, in the environment's own form."""

    def blank(space: Space) -> np.ndarray:
        return (np.zeros(space.shape) if space.is_continuous else space.low).astype(space.dtype)

    return map_spaces(blank, spaces)


def agents_rewards(spec: EnvironmentSpec, observation: Nest) -> Any:
    """Returns each agent's reward for the step that led to this observation, or None outside a game."""
    return observation[REWARDS] if spec.game else None


def find_bad_action(spec: EnvironmentSpec, action: Nest, xp: Any = np) -> Any:
    """Returns 0 if every agent's choice is one of its space's, and otherwise a code for `explain_bad_action`."""
    assert spec.game
    codes = [0]
    for index, agent in enumerate(spec.game.agents):
        spaces = spec.action[agent]
        for space, part in zip(flatten(spaces, spaces), flatten(spaces, action[agent]), strict=True):
            if space.is_continuous:
                continue
            is_bad = ((part < 0) | (part >= space.categories.ravel())).any()
            if xp is not np or is_bad:
                codes.append(is_bad * (2 * index + 1 + (part == FORBIDDEN_BY_THE_MASK).any()))
    return xp.array(codes, xp.int32).max()


def explain_bad_action(spec: EnvironmentSpec, code: int) -> str:
    assert spec.game
    index, is_forbidden = divmod(int(code) - 1, 2)
    agent = spec.game.agents[index]
    if is_forbidden:
        problem = "that the mask forbids. Have it choose among those that observation['action_mask'] allows"
    else:
        problem = f"outside its space, {describe(spec.action[agent])}"
    return f"the function that plays {agent} chose an action {problem}"
