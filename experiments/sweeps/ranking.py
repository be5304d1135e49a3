"""A run's score in a sweep, from what it has logged."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...runtime.errors import TroupeError
from ..storage.logs import read_rows
from ..storage.run_folder import Result, RunFolder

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

    def score(self, folder: RunFolder, after: int = -1, until: float = math.inf) -> float | None:
        """From its rows after one step, up to the first that reaches another. None if none has the metric."""
        rows = []
        for row in read_rows(folder.metrics_file, after):
            rows.append(row)
            if row["steps"] >= until:
                break
        return self.score_rows(rows, after)

    def score_rows(self, rows: Iterable[Mapping[str, Any]], after: int) -> float | None:
        """From these rows, which follow the step `after`."""
        points = [(row["steps"], row[self.metric]) for row in rows if self.metric in row]
        points = points if self.whole_curve else points[-1:]
        if any(value is None or not math.isfinite(value) for _, value in points):
            raise TroupeError(f"its {self.metric} is not finite.")
        if len(points) < 2:
            return points[0][1] if points else None
        # A row stands for the steps since the one before.
        starts = [max(after, 0), *(steps for steps, _ in points[:-1])]
        area = sum(value * (steps - start) for (steps, value), start in zip(points, starts, strict=True))
        return area / (points[-1][0] - starts[0])


def summary_numbers(summary: Result) -> dict[str, Any]:
    return {key: value for key, value in vars(summary).items() if type(value) in (int, float)}
