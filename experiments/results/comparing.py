"""Rank groups of runs by their final scores."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...configs.settings import Setting
from ...runtime.errors import TroupeError, suggestion
from ..storage.logs import read_rows
from .comparison import Comparison, Contest, Ranking, Standing
from .estimates import chance_of_beating, interquartile_mean
from .groups import Folders, Group, Run, find_runs, group_runs

_FEW_SEEDS = 5


class _Entry(NamedTuple):
    label: str
    scores: list[np.ndarray]  # for each environment, of each seed
    runs: list[Run]


def compare(
    folders: Folders,
    *,
    metric: str = "eval_return",
    labels: Sequence[str] = (),
    score_ranges: Mapping[str, Sequence[float]] | None = None,
) -> Comparison:
    """Compare the finished runs in or under `folders`, by the last value of `metric`.

    Runs that differ only in their seed form a group. `labels`, one for each folder, name groups and keep folders
    apart. Across environments, scores are scaled so that each one's `score_ranges[env]` runs from 0 to 1; by
    default that is its lowest and highest score here.
    """
    ranges = Setting("score_ranges", dict[str, tuple[float, ...]], {}).convert(score_ranges or {}, "score_ranges")
    runs, notes = find_runs(folders, labels)
    scores = _final_scores(runs, metric, notes)
    by_task = defaultdict(list)
    for run in runs:
        if run.folder.path in scores:
            by_task[_task_of(run, metric)].append(run)
    _check_ranges(ranges, by_task)
    entries: dict[str, list[_Entry]] = {}
    for task, members in sorted(by_task.items()):
        groups = group_runs(members)
        notes += _cautions(task, groups, len(by_task))
        entries[task] = [
            _Entry(group.label, [group.by_seed(lambda run: scores[run.folder.path])], group.runs) for group in groups
        ]
    if any(1 < len(entry.scores[0]) < _FEW_SEEDS for own in entries.values() for entry in own):
        notes.append(f"with fewer than {_FEW_SEEDS} seeds, a bootstrap interval is much too narrow.")
    overall = _rank_overall(entries, ranges, notes) if len(entries) > 1 else None
    return Comparison(metric, [_rank(task, own) for task, own in entries.items()], overall, notes)


def _final_scores(runs: Sequence[Run], metric: str, notes: list[str]) -> dict[Path, float]:
    scores, logged = {}, set[str]()
    for run in runs:
        path = run.folder.path
        try:
            summary = run.folder.read_summary()
        except (ValueError, TypeError) as error:
            notes.append(f"left out {path}: its summary.json cannot be read ({error}).")
            continue
        last = {key: value for row in read_rows(run.folder.metrics_file) for key, value in row.items()}
        last |= {key: value for key, value in vars(summary).items() if type(value) in (int, float)} if summary else {}
        logged.update(last)
        if summary is None:
            notes.append(f"left out {path}: it has not finished.")
        elif metric not in last:
            notes.append(f"left out {path}: it has no {metric}.")
        elif last[metric] is None or not math.isfinite(last[metric]):
            notes.append(f"left out {path}: its last {metric} is not finite.")
        else:
            scores[path] = last[metric]
    if metric not in logged:
        raise TroupeError(f"none of these runs has logged '{metric}'.{suggestion(metric, sorted(logged))}")
    if not scores:
        raise TroupeError("\n".join(["there is nothing to compare.", *notes]))
    return scores


def _task_of(run: Run, metric: str) -> str:
    """Scores are comparable only in one environment with the same arguments."""
    arguments = run.config.get("env_args") or {}
    if metric.removeprefix("best_").startswith("eval"):
        arguments = arguments | (run.config.get("eval_env_args") or {})
    return " ".join([run.source, *(f"{key}={value}" for key, value in sorted(arguments.items()))])


def _check_ranges(ranges: Mapping[str, Sequence[float]], by_task: Mapping[str, Sequence[Run]]) -> None:
    sources = sorted({runs[0].source for runs in by_task.values()})
    for env, bounds in ranges.items():
        if env not in sources:
            raise TroupeError(f"a score range is given for {env}, on which no run is.{suggestion(env, sources)}")
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise TroupeError(f"the score range of {env} must be a low and a high score, as in {env}=[0,500].")
    if ranges and len(by_task) == 1:
        raise TroupeError("score ranges put several environments on one scale, and these runs are all on one.")


def _cautions(task: str, groups: Sequence[Group], tasks: int) -> list[str]:
    notes = [
        f"on {task}, {group.label} has {group.describe_size()}. Runs with one seed were averaged; labels keep "
        "folders apart."
        for group in groups
        if len(group.runs) > len(group.seeds)
    ]
    if len(groups) == 1 and tasks > 1:
        notes.append(f"{groups[0].label} is alone on {task}, and scores on another environment are no match for it.")
    for key in ("steps", "eval_max_steps", "eval_sample", "target_return"):
        if len({group.runs[0].config.get(key) or None for group in groups}) > 1:
            values = "; ".join(f"{group.runs[0].config.get(key)} for {group.label}" for group in groups)
            notes.append(f"on {task}, the groups differ in {key}: {values}.")
    return notes


def _rank(env: str, entries: Sequence[_Entry]) -> Ranking:
    def standing(entry: _Entry) -> Standing:
        steps = entry.runs[0].config.get("steps") if len(entry.scores) == 1 else None
        scores, paths = np.concatenate(entry.scores).tolist(), [str(run.folder.path) for run in entry.runs]
        return Standing(entry.label, interquartile_mean(entry.scores), scores, paths, steps)

    standings = sorted(map(standing, entries), key=lambda each: (-each.iqm.value, each.label))
    scores = {entry.label: entry.scores for entry in entries}
    pairs = itertools.combinations([each.label for each in standings], 2)
    return Ranking(env, standings, [Contest(a, b, chance_of_beating(scores[a], scores[b])) for a, b in pairs])


def _rank_overall(
    entries: Mapping[str, Sequence[_Entry]], ranges: Mapping[str, Sequence[float]], notes: list[str]
) -> Ranking | None:
    scaled: dict[str, list[_Entry]] = defaultdict(list)
    scales = []
    for task, own in entries.items():
        seen = np.concatenate([entry.scores[0] for entry in own])
        low, high = ranges.get(own[0].runs[0].source, (seen.min(), seen.max()))
        scales.append(f"{low:g} to {high:g} on {task}")
        for entry in own:
            scaled[entry.label].append(entry._replace(scores=[(entry.scores[0] - low) / ((high - low) or 1)]))
    everywhere = [
        _Entry(label, [part.scores[0] for part in parts], [run for part in parts for run in part.runs])
        for label, parts in scaled.items()
        if len(parts) == len(entries)
    ]
    if len(everywhere) < (1 if ranges else 2):  # one group's own range would say nothing
        return None
    if partial := [label for label, parts in scaled.items() if len(parts) < len(entries)]:
        notes.append(f"not on every environment, and so not ranked across them: {'; '.join(partial)}.")
    notes.append(f"across environments, 0 to 1 stands for {'; '.join(scales)}.")
    if len({len(scores) for entry in everywhere for scores in entry.scores}) > 1:
        notes.append("across environments, one with more seeds weighs more in the IQM.")
    return _rank(f"all {len(entries)} environments, scaled", everywhere)
