"""The rules that a run needs its game to keep. They are checked on every step, on the host and in compiled code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import TroupeError
from ..specs.game import REWARDS, STATUS, Game, Status
from ..specs.reading import Reading
from ..specs.spaces import Nest

_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-5, 1e-7  # by which two equal rewards may differ
_KEEP_IT_ACTING = "Let the agent keep acting while it waits, and ignore its actions"


class BrokenRuleError(TroupeError):
    """A game has broken a rule. That is no passing fault, so it stops a run even where actors would be restarted."""


class _Step(NamedTuple):
    """One step of a game. Each array but `last` ends with an axis for the agents."""

    acted: Any
    status: Any  # after the step
    rewards: Any
    last: Any


class _Rule(NamedTuple):
    is_broken: Callable[[_Step], Any]
    problem: str


class Rules:
    """The rules for one run and its game. They take NumPy's arrays or JAX's, with or without a batch axis."""

    def __init__(self, game: Game, reading: Reading) -> None:
        self._rules = [] if game.takes_turns else [_clear_ending()]
        if reading.zero_sum and len(game.agents) > 1:
            self._rules.append(_zero_sum())
        if reading.shared_rewards:
            self._rules += [_shared_reward(game, team) for team in game.scored]
        if reading.learns and not game.takes_turns and (reason := _why_none_may_wait(game, reading)):
            self._rules += [_no_waiting(game, team, reason) for team in game.scored]

    def find(self, before: Nest, after: Nest, last: Any, xp: Any = np) -> Any:
        """Return the number of the first rule that a step between these observations breaks, from 1, or else 0."""
        step = _Step(before[STATUS] == Status.ACTS, after[STATUS], after[REWARDS], last)
        number = xp.zeros(xp.shape(last), xp.int32)
        for index in reversed(range(len(self._rules))):
            number = xp.where(self._rules[index].is_broken(step), index + 1, number)
        return number

    def explain(self, number: int) -> str:
        return self._rules[number - 1].problem


def _clear_ending() -> _Rule:
    def is_broken(step: _Step) -> Any:
        has_ended = step.acted & (step.status >= Status.TERMINATED)
        return ~step.last & has_ended.any(axis=-1) & ~(step.status == Status.ACTS).any(axis=-1)

    return _Rule(
        is_broken,
        "an agent has ended and none is to act, but another has not ended, so it is unclear whether the game is over. "
        "If it is, set terminated or truncated for every agent. If it is not, have acting(state) name an agent",
    )


def _zero_sum() -> _Rule:
    return _Rule(
        lambda step: _differ(step.rewards[..., 0], -step.rewards[..., 1]),
        "AlphaZero needs two players, of whom one wins what the other loses, but the rewards of this step do not add "
        "up to 0. Train another agent on this game, such as ppo",
    )


def _shared_reward(game: Game, team: str) -> _Rule:
    places = game.places(game.teams[team])

    def is_broken(step: _Step) -> Any:
        acted, rewards = step.acted[..., places], step.rewards[..., places]
        is_first = acted & (acted.cumsum(axis=-1) == 1)
        return (acted & _differ(rewards, (rewards * is_first).sum(axis=-1, keepdims=True))).any(axis=-1)

    return _Rule(
        is_broken,
        f"a mixer needs a shared reward, but this step pays the agents of team {team} differently. If they work "
        "together, add --average-rewards, and the team learns from their mean. Otherwise leave out --mixer",
    )


def _no_waiting(game: Game, team: str, reason: str) -> _Rule:
    places = game.places(game.teams[team])
    return _Rule(
        lambda step: ~step.last & (step.acted & (step.status == Status.WAITS))[..., places].any(axis=-1),
        f"an agent of team {team} stopped acting although it has not ended, and {reason}",
    )


def _why_none_may_wait(game: Game, reading: Reading) -> str | None:
    if reading.has_mixer:
        return f"a mixer has no value for an agent that waits. {_KEEP_IT_ACTING}, or leave out --mixer"
    if reading.info:
        return f"--info would miss the steps for which it waits. {_KEEP_IT_ACTING}, or leave out --info"
    if not game.may_wait:
        return (
            "this run's replay has no place for the move of an agent that waits. If the run was stored by an earlier "
            f"release, start a new one with --init-from. Otherwise: {_KEEP_IT_ACTING.lower()}"
        )
    return None


def _differ(one: Any, other: Any) -> Any:
    return abs(one - other) > _RELATIVE_ROUNDING * (abs(one) + abs(other)) + _ABSOLUTE_ROUNDING
