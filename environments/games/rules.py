"""The rules that a run needs its game to keep. They are checked on every step, on the host and in compiled code."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...runtime.errors import TroupeError
from ..specs.game import REWARDS, STATUS, Game, Status
from ..specs.reading import Reading
from ..specs.spaces import Nest

_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-5, 1e-7  # by which two equal rewards may differ
_KEEP_IT_ACTING = "Let the agent keep acting while it waits, and ignore its actions"


class BrokenRuleError(TroupeError):
    """A game has broken a rule. That is no passing fault, so it stops a run even where actors would be restarted."""


class Rules:
    """Checks the rules for one run and its game, on NumPy's arrays or JAX's, with or without a batch axis."""

    def __init__(self, game: Game, reading: Reading) -> None:
        self._game, self._reading = game, reading
        self._places = {team: game.places(game.teams[team]) for team in game.scored}

    def find(self, before: Nest, after: Nest, last: Any, xp: Any = np) -> Any:
        """Returns the number of the first rule that a step between these observations breaks, from 1, or else 0."""
        number = xp.zeros(xp.shape(last), xp.int32)
        for index, (_, is_broken) in enumerate(self._check(before[STATUS], after[STATUS], after[REWARDS], last)):
            number = xp.where((number == 0) & is_broken, index + 1, number)
        return number

    def explain(self, number: int) -> str:
        blank = np.zeros(len(self._game.agents))
        return [problem for problem, _ in self._check(blank, blank, blank, np.False_)][number - 1]

    def _check(self, before: Any, status: Any, rewards: Any, last: Any) -> Iterator[tuple[str, Any]]:
        """Yields each rule's error message, and whether the step breaks the rule."""
        game, reading, acted = self._game, self._reading, before == Status.ACTS
        if not game.takes_turns:
            problem = (
                "an agent has ended and none is to act, but another has not ended, so it is unclear whether the game "
                "is over. If it is, set terminated or truncated for every agent. If it is not, have acting(state) "
                "name an agent"
            )
            has_ended = (acted & (status >= Status.TERMINATED)).any(axis=-1)
            yield problem, ~last & has_ended & ~(status == Status.ACTS).any(axis=-1)
        if reading.zero_sum and len(game.agents) > 1:
            problem = (
                "AlphaZero needs two players, of whom one wins what the other loses, but the rewards of this step do "
                "not add up to 0. Train another agent on this game, such as ppo"
            )
            yield problem, _differ(rewards[..., 0], -rewards[..., 1])
        for team, places in self._places.items():
            acts, paid = acted[..., places], rewards[..., places]
            if reading.shared_rewards:
                problem = (
                    f"a mixer needs a shared reward, but this step pays the agents of team {team} differently. If they "
                    "work together, add --average-rewards, and the team learns from their mean. Otherwise leave out "
                    "--mixer"
                )
                paid_to_first = (paid * (acts & (acts.cumsum(axis=-1) == 1))).sum(axis=-1, keepdims=True)
                yield problem, (acts & _differ(paid, paid_to_first)).any(axis=-1)
            if reading.learns and not game.takes_turns and (reason := _why_none_may_wait(game, reading)):
                problem = f"an agent of team {team} stopped acting although it has not ended, and {reason}"
                yield problem, ~last & (acts & (status[..., places] == Status.WAITS)).any(axis=-1)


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
