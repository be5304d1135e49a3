"""Rank groups of runs by their final scores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...configs.settings import Setting
from ...runtime.errors import TroupeError, suggestion
from .comparison import Comparison, Ranking, Standing
from .estimates import FAILED, interquartile_mean, trimmed_mean
from .groups import Folders, Group, Run, find_runs, groups_with_any
from .scores import Ending, Scores, read_endings, scores_of


class _Entry(NamedTuple):
    label: str
    scores: list[Scores]  # for each environment
    runs: list[Run]  # that finished or failed
    steps: list[int]  # of each finished run; empty across environments


def compare(
    folders: Folders,
    *,
    metric: str = "eval_return",
    labels: Sequence[str] = (),
    score_ranges: Mapping[str, Sequence[float]] | None = None,
) -> Comparison:
    """Compare the runs in or under `folders`, by the last value of `metric`. A failed run loses to every score.

    Runs that differ only in their seed form a group. `labels`, one for each folder, name groups and keep folders
    apart. Across environments, scores are scaled so that each one's `score_ranges[env]` runs from 0 to 1; by
    default that is its lowest and highest score here.
    """
    ranges = Setting("score_ranges", dict[str, tuple[float, ...]], {}).convert(score_ranges or {}, "score_ranges")
    runs, notes = find_runs(folders, labels)
    endings = read_endings(runs, metric, notes)
    by_task: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_task[_task_of(run, metric)].append(run)
    by_task = {task: own for task, own in by_task.items() if any(run.folder.path in endings for run in own)}
    _check_ranges(ranges, by_task)
    entries: dict[str, list[_Entry]] = {}
    for task, members in sorted(by_task.items()):
        groups = sorted(groups_with_any(members, endings), key=lambda group: group.label)
        notes += _cautions(task, [group.among(endings) for group in groups], len(by_task))
        entries[task] = [_entry_of(group, endings) for group in groups]
    if any(entry.scores[0].missing for own in entries.values() for entry in own):
        notes.append("a group with seeds that were left out is placed as if those had failed.")
    overall = _rank_overall(entries, ranges, notes) if len(entries) > 1 else None
    return Comparison(metric, [_rank(task, own) for task, own in entries.items()], overall, notes)


def _entry_of(group: Group, endings: Mapping[Path, Ending]) -> _Entry:
    ended = group.among(endings).runs
    steps = [endings[run.folder.path].steps for run in ended]
    return _Entry(group.label, [scores_of(group, endings)], ended, [each for each in steps if each is not None])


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
            notes.append(f"on {task}, the groups were given different {key}: {values}.")
    return notes


def _rank(env: str, entries: Sequence[_Entry]) -> Ranking:
    ordered = sorted(entries, key=_place)
    return Ranking(env, [_standing(entry) for entry in ordered], {entry.label: entry.scores for entry in ordered})


def _place(entry: _Entry) -> tuple[float, float, float, str]:
    """A missing seed counts as failed, since it may have been killed: no group may lead on its survivors alone."""
    scores = np.concatenate([each.filled(FAILED) for each in entry.scores])
    finished = scores[scores != FAILED]
    mean = float(finished.mean()) if len(finished) else FAILED
    return -float(trimmed_mean(scores)), -len(finished) / len(scores), -mean, entry.label


def _standing(entry: _Entry) -> Standing:
    known = [each.known for each in entry.scores]
    scores = np.concatenate(known).tolist()
    return Standing(
        label=entry.label,
        iqm=interquartile_mean(known),
        scores=scores,
        runs=[str(run.folder.path) for run in entry.runs],
        steps=max(entry.steps, default=None),
        fewest_steps=min(entry.steps, default=None),
        failed=scores.count(FAILED),
        missing=sum(each.missing for each in entry.scores),
    )


def _rank_overall(
    entries: Mapping[str, Sequence[_Entry]], ranges: Mapping[str, Sequence[float]], notes: list[str]
) -> Ranking | None:
    scaled: dict[str, list[_Entry]] = defaultdict(list)
    scales = []
    for task, own in entries.items():
        seen = [score for entry in own for score in entry.scores[0].known if score != FAILED]
        low, high = ranges.get(own[0].runs[0].source, (min(seen, default=0), max(seen, default=1)))
        scales.append(f"{low:g} to {high:g} on {task}")
        for entry in own:
            known, missing = entry.scores[0]
            scaled[entry.label].append(entry._replace(scores=[Scores((known - low) / ((high - low) or 1), missing)]))
    everywhere = [
        _Entry(label, [part.scores[0] for part in parts], [run for part in parts for run in part.runs], [])
        for label, parts in scaled.items()
        if len(parts) == len(entries)
    ]
    if len(everywhere) < (1 if ranges else 2):  # one group's own range would say nothing
        return None
    if partial := [label for label, parts in scaled.items() if len(parts) < len(entries)]:
        notes.append(f"not on every environment, and so not ranked across them: {'; '.join(partial)}.")
    notes.append(f"across environments, 0 to 1 stands for {'; '.join(scales)}.")
    if len({len(scores.known) for entry in everywhere for scores in entry.scores}) > 1:
        notes.append("across environments, one with more seeds weighs more in the IQM.")
    return _rank(f"all {len(entries)} environments, scaled", everywhere)
