"""Defines the results that a sweep returns, and the tables that it prints."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..results.comparison import text_table
from .ranking import Ranking


@dataclass(frozen=True)
class SweepResult:
    """Its text is a table of the trials, best first.

    Each trial has `values`, its seeds' scores as `returns`, and their mean as `score`. A seed that failed has None,
    and one that has not finished is left out. A trial with a failed seed has None as its score, and the first error as
    `failure`; a pruned one has its step as `pruned_at`. `rerun` has the best trial's scores on fresh seeds, if it was
    chosen from several. `best` is the run folder of the best trial's best seed.
    """

    trials: list[dict[str, Any]]
    best_config: Path
    rerun: list[float | None]
    ranking: Ranking
    best: Path

    def __fspath__(self) -> str:
        return str(self.best)

    def __str__(self) -> str:
        again = _describe_rerun(f"Trial {self.ranking.order(self.trials)[0]}", self.rerun, self.ranking)
        return "\n".join([trials_table(self.trials, self.ranking), *again, f"Best config: {self.best_config}"])


@dataclass(frozen=True)
class PopulationResult:
    """`best` is the run folder of the best member, and `eval_return` its mean return over 100 new episodes.

    `schedule` has the `values` with which it and those that it copied trained, each from its `steps` on, and `rerun`
    the scores of fresh seeds that followed that schedule alone. Each of `members` has its last `values` and `score`,
    or None and a `failure`. `lineage` is the picture, and `generations` has every member's values and score at each
    pause.
    """

    best: Path
    eval_return: float
    schedule: list[dict[str, Any]]
    rerun: list[float | None]
    members: list[dict[str, Any]]
    lineage: Path
    ranking: Ranking
    generations: list[dict[str, Any]]

    def __fspath__(self) -> str:
        return str(self.best)

    def __str__(self) -> str:
        names = list(self.schedule[0]["values"])
        members = [["member", self.ranking.title, *names]]
        for number in self.ranking.order(self.members):
            member = self.members[number]
            members.append([str(number), _show_each([member["score"]]), *map(_show, member["values"].values())])
        schedule = [["from step", "in member", *names]]
        schedule += [[f"{e['steps']:,}", str(e["member"]), *map(_show, e["values"].values())] for e in self.schedule]
        games = "in new matches" if self.ranking.by_matches else "on new episodes"
        return "\n".join(
            [
                f"{text_table(members)}\n\nThe best member's schedule:\n{text_table(schedule)}\n",
                *_describe_rerun("That schedule alone", self.rerun, self.ranking),
                f"Best member: {self.best}, with return {_show(self.eval_return)} {games}",
                f"Lineage: {self.lineage}",
            ]
        )


def trials_table(trials: Sequence[Mapping[str, Any]], ranking: Ranking) -> str:
    rows = [["trial", ranking.title, "each seed", *trials[0]["values"]]]
    for number in ranking.order(trials):
        trial = trials[number]
        score = f"pruned at {trial['pruned_at']:,}" if "pruned_at" in trial else _show_mean(trial["returns"])
        rows.append([str(number), score, _show_each(trial["returns"]), *map(_show, trial["values"].values())])
    return text_table(rows)


def _describe_rerun(winner: str, scores: Sequence[float | None], ranking: Ranking) -> list[str]:
    return [f"{winner} on fresh seeds: {ranking.title} {_show_mean(scores)} ({_show_each(scores)})"] if scores else []


def _show_mean(scores: Sequence[Any]) -> str:
    if not scores:
        return "failed"
    return f"{scores.count(None)} of {len(scores)} failed" if None in scores else _show(statistics.fmean(scores))


def _show_each(scores: Sequence[float | None]) -> str:
    return " ".join("failed" if score is None else _show(score) for score in scores)


def _show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
