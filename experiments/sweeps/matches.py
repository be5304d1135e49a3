"""Rank runs by matches, where each plays all sides of a zero-sum game and so always has the same return."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...configs.run import RunConfig
from ...runtime.seeds import Stream
from ...runtime.xla.compilation_cache import caching_compilations
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from .ranking import Ranking

if TYPE_CHECKING:  # it loads JAX
    from ..results.matches import Match

RIVALS = 4  # at least this many entrants, or else all, play against everyone
AGAINST_RANDOM, AGAINST_MEMBERS = "against_random", "against_members"
_FILE = "matches.jsonl"
_ROUNDING = 1e-5
_OF_A_TEAM = "eval_team_return/"  # only runs of games log this


class Player(NamedTuple):
    """A run's policy as it was at a step."""

    folder: Path
    steps: int


class Matches:
    """Plays matches for one sweep. Their seeds are fixed, so a match that is played again has the same result."""

    def __init__(self, run: RunConfig, ranking: Ranking) -> None:
        self._run, self._may_apply = run, ranking.metric == "eval_return" and not run.fixed_teams
        self._sign = ranking.sign
        self._played: dict[tuple[Player, Player], Match] = {}

    def are_needed(self, returns: Sequence[float], example: RunFolder, after: int = -1) -> bool:
        """Whether these returns are all the same, and come from a game in which a run plays against itself.

        `example` is one of their runs, which has been evaluated after the step `after`.
        """
        if not self._may_apply or max(returns) - min(returns) > _ROUNDING:
            return False
        if not any(name.startswith(_OF_A_TEAM) for row in read_rows(example.metrics_file, after) for name in row):
            return False
        from ...environments.specs.spec import EnvironmentSpec
        from ..storage.checkpoints import find_policy

        game = EnvironmentSpec.from_json(find_policy(example, "last")[0].read("policy")["spec"]).game
        return game is not None and len(game.agents) > 1

    def league(self, entrants: Mapping[int, Sequence[Player]], tie: float) -> tuple[dict[int, list[float]], list[int]]:
        """Return the scores of each entrant's players, and the entrants that they played against.

        Those rivals are the first few entrants, and then whichever leads, until the leader has played everyone.
        Each player meets the rivals' players at its own index, and `tie` is its return against itself. There are no
        scores if every game was drawn, as in a cooperative game.
        """
        self._played.clear()
        rivals = list(entrants)[:RIVALS]

        def score(own: Player, index: int) -> float:
            met = (entrants[each][index] for each in rivals)
            return statistics.fmean(tie if rival == own else self.score(own, [rival]) for rival in met)

        while True:
            scores = {
                number: [score(own, index) for index, own in enumerate(players)] for number, players in entrants.items()
            }
            if all(map(_is_all_draws, self._played.values())):
                return {}, []
            if (leader := max(scores, key=lambda number: self._sign * statistics.fmean(scores[number]))) in rivals:
                return scores, rivals
            rivals.append(leader)

    def score(self, own: Player, rivals: Sequence[Player], new_episodes: int = 0) -> float:
        """The player's mean return against these rivals, from every seat.

        The games are the league's, unless `new_episodes` asks for that many others from each seat.
        """
        from ..results.loading import load
        from ..results.matches import play_runs

        played = {} if new_episodes else self._played
        episodes = new_episodes or max(self._run.eval_episodes, 1)
        for rival in rivals:
            if (own, rival) not in played:
                sides = load(own.folder, own.steps), load(rival.folder, rival.steps)
                seed = (self._run.seed, Stream.EVALUATION, new_episodes)
                with caching_compilations():
                    played[own, rival] = play_runs(*sides, str(rival.folder), episodes, seed)
        return statistics.fmean(_mean_return(played[own, rival]) for rival in rivals)

    def progress(self, own: Player, score: float, may_play: bool = True) -> float | None:
        """A score by which to compare a run with others that it cannot meet, as pruning must.

        It is `score`, unless that is the 0 of a zero-sum game. It is then the return against random play, which is
        kept in the run's folder. It is None if that match was never played and `may_play` is false.
        """
        folder = RunFolder(own.folder)
        if not self.are_needed([score, 0], folder):
            return score
        if (known := read_scores(folder, AGAINST_RANDOM).get(own.steps)) is not None or not may_play:
            return known
        from ..results.loading import evaluate
        from ..results.matches import Match

        episodes = max(self._run.eval_episodes, 1)
        match = evaluate(own.folder, checkpoint=own.steps, against="random", episodes=episodes, seed=self._run.seed)
        assert isinstance(match, Match)
        score = score if _is_all_draws(match) else _mean_return(match)
        write_score(folder, AGAINST_RANDOM, own.steps, score)
        return score


def read_scores(folder: RunFolder, kind: str, after: float = -math.inf) -> dict[int, float]:
    """A run's scores in matches of one kind, by step."""
    return {row["steps"]: row[kind] for row in read_rows(folder.path / _FILE, after) if kind in row}


def write_score(folder: RunFolder, kind: str, steps: int, score: float) -> None:
    with (folder.path / _FILE).open("a") as file:
        file.write(json.dumps({"steps": steps, kind: score}) + "\n")


def _is_all_draws(match: "Match") -> bool:
    return match.total.draws == match.total.games


def _mean_return(match: "Match") -> float:
    """Every seat weighs the same, even one from which the match has only a single game."""
    returns = iter(match.returns)
    return statistics.fmean(statistics.fmean(next(returns) for _ in range(seat.games)) for seat in match.seats.values())
