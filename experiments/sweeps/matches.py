"""Ranks runs by matches, where each plays all sides of a zero-sum game and so always has the same return."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...configs.run import RunConfig
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import SweepError, TroupeError, warn
from ...runtime.seeds import Stream
from ...runtime.xla.compilation_cache import caching_compilations
from ..results.evaluating import evaluate
from ..results.loading import load
from ..results.matches import Match, play_runs
from ..storage.checkpoints import find_policy
from ..storage.finishes import as_it_ended
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from .ranking import Ranking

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
        self._has_warned = False

    def are_needed(self, returns: Sequence[float], runs: Sequence[RunFolder]) -> bool:
        """Return whether these runs play a zero-sum game against themselves. `returns` are their scores.

        Equal scores alone may be a tie. So the return must never have varied in all that the runs have logged, which
        includes the exploring moves with which their training began.
        """
        if not self._may_apply or _varies(returns):
            return False
        logged: dict[str, list[float]] = {"eval_return": [], "episode_return": []}
        for run in runs:
            rows = list(read_rows(run.metrics_file))
            for name, values in logged.items():
                values += [row[name] for row in rows if row.get(name) is not None]
            is_a_game = any(name.startswith(_OF_A_TEAM) for row in rows for name in row)
            if not is_a_game or any(map(_varies, logged.values())):
                return False
        game = EnvironmentSpec.from_json(find_policy(runs[0], "last")[0].read("policy")["spec"]).game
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
        """Return the player's mean return against these rivals, from every seat.

        The games are the league's, unless `new_episodes` asks for that many others from each seat.
        """
        played = {} if new_episodes else self._played
        episodes = new_episodes or max(self._run.eval_episodes, 1)
        for rival in rivals:
            if (own, rival) not in played:
                played[own, rival] = self._play(own, rival, episodes, (self._run.seed, Stream.EVALUATION, new_episodes))
        return statistics.fmean(_mean_return(played[own, rival]) for rival in rivals)

    def _play(self, own: Player, rival: Player, episodes: int, seed: Sequence[int]) -> Match:
        def play(sample: bool | None) -> Match:
            with caching_compilations():
                ours, theirs = (load(_holding(each), each.steps, {"eval_sample": sample}) for each in (own, rival))
                return play_runs(ours, theirs, str(rival.folder), episodes, seed)

        match = play(None)
        if match.repeated_seats and not self._run.eval_sample:  # one game is too little to rank by
            match = play(True)
        if match.repeated_seats and not self._has_warned:
            self._has_warned = True
            warn(
                f"{own.folder} and {rival.folder} repeat the same game from a seat, even with drawn moves. The "
                "ranking rests on a single game there, as it may in other matches."
            )
        return match

    def against_random(self, own: Player, tie: float) -> float:
        """Return the player's return against random play, by which it compares with runs that it cannot meet.

        The score is kept in the run's folder. It is `tie` if every game was drawn.
        """
        if (score := read_scores(folder := RunFolder(own.folder), AGAINST_RANDOM).get(own.steps)) is None:
            episodes, seed = max(self._run.eval_episodes, 1), self._run.seed
            match = evaluate(_holding(own), checkpoint=own.steps, against="random", episodes=episodes, seed=seed)
            assert isinstance(match, Match)
            score = tie if _is_all_draws(match) else _mean_return(match)
            write_score(folder, AGAINST_RANDOM, own.steps, score)
        return score


def read_scores(folder: RunFolder, kind: str) -> dict[int, float]:
    """Return a run's scores in matches of one kind, by step."""
    return {row["steps"]: row[kind] for row in read_rows(folder.path / _FILE) if kind in row}


def write_score(folder: RunFolder, kind: str, steps: int, score: float) -> None:
    with (folder.path / _FILE).open("a") as file:
        file.write(json.dumps({"steps": steps, kind: score}) + "\n")


def _holding(player: Player) -> Path:
    """Return the folder that holds the player's policy."""
    try:
        find_policy(RunFolder(path := as_it_ended(player.folder, player.steps)), player.steps)
    except TroupeError:
        raise SweepError(
            f"{player.folder} has lost its policy of step {player.steps:,}, so it cannot play the sweep's matches. "
            "Move it out of the sweep, which then trains it anew."
        ) from None
    return path


def _varies(returns: Sequence[float]) -> bool:
    return bool(returns) and max(returns) - min(returns) > _ROUNDING


def _is_all_draws(match: Match) -> bool:
    return match.total.draws == match.total.games


def _mean_return(match: Match) -> float:
    """Return the mean over seats, so that a seat with only a single game weighs as much as any other."""
    returns = iter(match.returns)
    return statistics.fmean(statistics.fmean(next(returns) for _ in range(seat.games)) for seat in match.seats.values())
