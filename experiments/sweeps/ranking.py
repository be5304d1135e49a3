"""A run's score in a sweep, from what it has logged."""

import dataclasses
import math
from typing import Any

from ...runtime.errors import TroupeError
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder

ONLY_IN_THE_SUMMARY = ("train_seconds", "best_eval_return", "skipped_updates")


@dataclasses.dataclass(frozen=True)
class Ranking:
    metric: str = "eval_return"
    minimize: bool = False
    whole_curve: bool = False

    @property
    def sign(self) -> int:
        """A score times this is higher for the better run."""
        return -1 if self.minimize else 1

    @property
    def title(self) -> str:
        name = "return" if self.metric == "eval_return" else self.metric
        return f"mean {name}" if self.whole_curve else name

    def score(self, folder: RunFolder, after: int = -1, until: float = math.inf) -> float | None:
        """From its rows after one step, up to the first that reaches another. None if none has the metric."""
        points = []
        for row in read_rows(folder.metrics_file, after):
            if self.metric in row:
                points.append((row["steps"], row[self.metric]))
            if row["steps"] >= until:
                break
        if not points and math.isinf(until) and (value := summary_numbers(folder).get(self.metric)) is not None:
            return value
        points = points if self.whole_curve else points[-1:]
        if any(value is None or not math.isfinite(value) for _, value in points):
            raise TroupeError(f"its {self.metric} is not finite.")
        if len(points) < 2:
            return points[0][1] if points else None
        # A row stands for the steps since the one before.
        starts = [max(after, 0), *(steps for steps, _ in points[:-1])]
        area = sum(value * (steps - start) for (steps, value), start in zip(points, starts, strict=True))
        return area / (points[-1][0] - starts[0])


def summary_numbers(folder: RunFolder) -> dict[str, Any]:
    summary = folder.read_summary()
    return {key: value for key, value in vars(summary).items() if type(value) in (int, float)} if summary else {}
