"""Reads what a sweep or a population has tried, and how each setting scored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..results.groups import FoundRun
from ..storage.run_folder import read_record
from ..storage.sweep_file import FORMAT_VERSION, RESULTS, read_sweep
from .series import Series

Points = dict[str, list[tuple[Any, float]]]  # for each searched field, pairs of its value and a run's score


def scores_by_setting(
    folder: Path, runs: Sequence[FoundRun], series: Mapping[FoundRun, Mapping[str, Series]]
) -> Points:
    """Takes the scores by which a finished sweep has ranked its runs. Until then, it takes each run's latest."""
    stored = read_sweep(folder)
    results = read_record(folder / RESULTS, dict, "Repeat the sweep's command to write it again.", FORMAT_VERSION) or {}
    if generations := results.get("generations"):
        scored = [(each["values"], each["score"]) for each in generations[-1]["members"]]
    elif "trials" in results:
        scored = [(trial["values"], score) for trial in results["trials"] for score in trial["returns"]]
    else:
        metric = stored.get("ranking", {}).get("metric", "eval_return")
        logged = [run for run in runs if metric in series[run]]
        scored = [(_values_of(run, stored["trials"]), series[run][metric].last) for run in logged]
    points = {
        name: [(values[name], score) for values, score in scored if name in values and score is not None]
        for name in stored["plan"]["search"]
    }
    return {name: each for name, each in points.items() if each}


def _values_of(run: FoundRun, trials: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    path = run.folder.path
    number = int((path if path.name.startswith("member-") else path.parent).name.rpartition("-")[2])
    return trials[number]["values"] if number < len(trials) else {}
