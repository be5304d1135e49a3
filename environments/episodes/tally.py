"""Adds up each environment's episode as it goes, on the host or in compiled code."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..specs.game import Game
from .info import EpisodeInfo

TEAM_RETURN = "team_return/"


class Tally(NamedTuple):
    """Holds the sums of the episode so far, with a row for each environment."""

    score: Any
    length: Any
    info_sums: Any  # a column for each key that the run names
    latest_info: Any  # the same and then success; NaN where none has come
    agents_scores: Any = None  # in a game, a column for each agent

    @classmethod
    def start(cls, keys: Sequence[str], game: Game | None, *rows: int, xp: Any = np) -> "Tally":
        zeros, scores = xp.zeros(rows, float), xp.zeros((*rows, len(game.agents))) if game else None
        info = xp.zeros((*rows, len(keys))), xp.zeros((*rows, len(keys) + 1)) + np.nan
        return cls(zeros, zeros.astype(int), *info, scores)

    def add(self, reward: Any, info: Any, agents_rewards: Any = None) -> "Tally":
        """Adds one step. `info` has the form of `latest_info`, or is None if nothing was read."""
        score, length, sums, latest, scores = self
        if info is not None:
            xp = latest.__array_namespace__()
            is_absent = xp.isnan(info)
            latest = xp.where(is_absent, latest, info)
            sums = sums + xp.where(is_absent, 0, info)[..., :-1] if sums.size else sums
        return Tally(score + reward, length + 1, sums, latest, None if scores is None else scores + agents_rewards)

    def clear(self, rows: Sequence[int]) -> None:
        """Starts new episodes in these rows. It writes in place, and so works only on the host."""
        self.score[rows] = self.length[rows] = self.info_sums[rows] = 0
        self.latest_info[rows] = np.nan
        if self.agents_scores is not None:
            self.agents_scores[rows] = 0


class Finished(NamedTuple):
    row: int
    score: float
    length: float
    info: EpisodeInfo
    is_cut: bool = False  # whether max_episode_steps cut it before it had ended by itself


class EpisodeLog:
    """Collects the episodes that have ended, with their info under the names of its metrics."""

    def __init__(self, keys: Sequence[str], game: Game | None) -> None:
        self._keys, self._game = keys, game
        self._have_come: set[str] = set()
        self._finished: list[Finished] = []

    def add(self, tally: Tally, row: int, is_cut: bool = False) -> None:
        *latest, success = tally.latest_info[row].tolist()
        info = {} if math.isnan(success) else {"success_rate": success}
        for key, total, final in zip(self._keys, tally.info_sums[row].tolist(), latest, strict=True):
            if not math.isnan(final):
                self._have_come.add(key)
                info |= {f"info/{key}": total, f"info_last/{key}": final}
            elif key in self._have_come:
                info[f"info/{key}"] = total
        if self._game:
            returns = self._game.team_returns(tally.agents_scores[row])
            info |= {f"{TEAM_RETURN}{team}": each for team, each in returns.items()}
        self._finished.append(Finished(row, tally.score[row].item(), tally.length[row].item(), info, is_cut))

    def take(self) -> list[Finished]:
        """Returns the episodes that have ended since the last call."""
        finished, self._finished = self._finished, []
        return finished
