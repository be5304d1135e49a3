"""Scores a sweep's runs by the rows that they have logged, and puts trials in order."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...runtime.errors import TroupeError

ONLY_IN_THE_SUMMARY = ("train_seconds", "best_eval_return", "skipped_updates")


@dataclasses.dataclass(frozen=True)
class Ranking:
    metric: str = "eval_return"
    minimize: bool = False
    whole_curve: bool = False
    by_matches: bool = False  # in a result: the runs were scored against each other

    @property
    def sign(self) -> int:
        """A score times this is higher for the better run."""
        return -1 if self.minimize else 1

    @property
    def title(self) -> str:
        if self.by_matches:
            return "return in matches"
        name = "return" if self.metric == "eval_return" else self.metric
        return f"mean {name}" if self.whole_curve else name

    def score(self, rows: Iterable[Mapping[str, Any]], after: int = -1, until: float = math.inf) -> float | None:
        """Score the rows after step `after`, up to the first that reaches `until`, if any has the metric."""
        points = []
        for row in rows:
            points += [(row["steps"], row[self.metric])] if self.metric in row else []
            if row["steps"] >= until:
                break
        points = points if self.whole_curve else points[-1:]
        if any(value is None or not math.isfinite(value) for _, value in points):
            raise TroupeError(f"its {self.metric} is not finite.")
        if len(points) < 2:
            return points[0][1] if points else None
        starts = [max(after, 0), *(steps for steps, _ in points[:-1])]  # a row stands for the steps since the last
        area = sum(value * (steps - start) for (steps, value), start in zip(points, starts, strict=True))
        return area / (points[-1][0] - starts[0])

    def order(self, trials: Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the numbers of trials or members, best first. One that lost a seed follows all that lost none."""

        def rank(number: int) -> tuple[bool, float, int, float]:
            trial = trials[number]
            finished = [each for each in trial.get("returns", [trial["score"]]) if each is not None]
            mean = self.sign * statistics.fmean(finished or [0])
            return trial["score"] is not None, trial.get("pruned_at", 0), len(finished), mean

        return sorted(range(len(trials)), key=rank, reverse=True)
