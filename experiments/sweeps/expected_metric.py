"""Tells early that a run will never log the metric by which its sweep ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...configs.run import RunConfig
from ...runtime.errors import SweepError, suggestion

_SHARE_OF_THE_RUN = 0.1


class ExpectedMetric:
    def __init__(self, name: str, run: RunConfig, earlier_rows: Iterable[Mapping[str, Any]]) -> None:
        self._name, self._run, self._seen = name, run, set[str]().union(*earlier_rows)

    def see(self, row: Mapping[str, float]) -> None:
        self._seen.update(row)
        if self._name not in self._seen and self._has_had_its_chance(row):
            raise never_logged(self._name, self._seen)

    def _has_had_its_chance(self, row: Mapping[str, float]) -> bool:
        run = self._run
        if run.callbacks or self._name.endswith("success_rate"):  # these can begin at any time
            return False
        has_run = (
            row["learner_steps"] and (row["episodes"] or run.dataset) and row["steps"] >= _SHARE_OF_THE_RUN * run.steps
        )
        return bool(has_run) and ("eval_return" in self._seen or "eval" not in self._name)


def never_logged(name: str, logged: Iterable[str]) -> SweepError:
    names = sorted(logged)
    whole = next((each for each in names if each.endswith(f"/{name}")), name)
    hint = suggestion(whole, names) or f" They log {', '.join(names)}."
    return SweepError(f"these runs log no metric '{name}'.{hint} The same command with another --metric goes on.")
