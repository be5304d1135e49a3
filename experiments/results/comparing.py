"""Ranks groups of runs by their final scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...configs.settings import Setting
from ...runtime.errors import TroupeError, suggestion
from ..storage.logs import read_rows
from ..storage.sweep_file import pruned_at
from .comparison import Comparison, Ranking, Standing
from .estimates import FAILED, Estimate, fill_missing, interquartile_mean, known, trimmed_mean
from .groups import (
    Folders,
    FoundRun,
    Group,
    baselines_of,
    by_seed,
    describe_size,
    find_runs,
    group_runs,
    split_by,
    split_players,
    task_of,
)

Tasks = Mapping[str, Mapping[str, Group]]  # the groups on each environment, by label


def compare(
    folders: Folders,
    *,
    metric: str = "eval_return",
    labels: Sequence[str] = (),
    score_ranges: Mapping[str, Sequence[float]] | None = None,
    lower_is_better: bool = False,
    against: Any = (),
) -> Comparison:
    """Compare the runs in or under `folders`, by the last value of `metric`. A failed run loses to every score.

    Runs that differ only in their seed form a group. `labels`, one for each folder, name groups and keep folders
    apart. Across environments, scores are scaled so that each one's `score_ranges[env]` runs from 0 to 1; by
    default that is its lowest and highest score here.

    `against` is `"random"`, a function from one observation to an action, or a list of them. Each plays 100 episodes
    in every environment.
    """
    ranges = Setting("score_ranges", dict[str, tuple[float, ...]], {}).convert(score_ranges or {}, "score_ranges")
    folders, players = split_players(folders, against)
    runs, notes = find_runs(folders, labels)
    logged: set[str] = set()
    runs = [_with_score(run, metric, notes, logged) for run in runs]
    if not any(math.isfinite(run.score) for run in runs):
        hint = "" if metric in logged else f" No run has logged '{metric}'.{suggestion(metric, sorted(logged))}"
        raise TroupeError("\n".join([f"there is nothing to compare.{hint}", *notes]))
    sign = -1 if lower_is_better else 1  # Ranking goes by scores of which the higher is the better.
    runs = [replace(run, score=_signed(run.score, sign)) for run in runs]
    by_task = split_by(runs, lambda run: task_of(run, metric))
    tasks = {task: groups for task, own in by_task.items() if (groups := group_runs(own, _has_ended))}
    _check_ranges(ranges, sorted({run.source for run in runs if _has_ended(run)}), len(tasks))
    notes += _cautions(tasks)
    rankings = []
    for task, groups in tasks.items():
        ranking = _rank(task, {label: [group] for label, group in groups.items()})
        baselines = baselines_of(players, next(iter(groups.values()))[0], metric)
        rankings.append(
            replace(ranking, groups=[_as_logged(each, sign) for each in ranking.groups], baselines=baselines)
        )
    if any(group.missing for ranking in rankings for group in ranking.groups):
        notes.append("a group with seeds that were left out is placed as if those had failed.")
    overall = _rank_overall(tasks, ranges, notes, sign) if len(tasks) > 1 else None
    return Comparison(metric, rankings, overall, notes, bool(lower_is_better))


def _signed(score: Any, sign: int) -> Any:
    return score if score in (None, FAILED) else sign * score


def _as_logged(standing: Standing, sign: int) -> Standing:
    value, *ends = (_signed(each, sign) for each in standing.iqm)
    return standing._replace(
        iqm=Estimate(value, *ends[::sign]), scores=[_signed(each, sign) for each in standing.scores]
    )


def _with_score(run: FoundRun, metric: str, notes: list[str], logged: set[str]) -> FoundRun:
    """Reads a run's score. It adds to `notes` if there is none, and adds the run's metrics to `logged`."""
    path, is_evaluation = run.folder.path, metric.startswith("eval_")
    try:
        summary = run.folder.read_summary()
    except (ValueError, TypeError) as error:
        notes.append(f"left out {path}: its summary.json cannot be read ({error}).")
        return run
    last = {key: value for row in read_rows(run.folder.metrics_file) for key, value in row.items()}
    last |= {key: value for key, value in vars(summary).items() if type(value) in (int, float)} if summary else {}
    logged.update(last)
    if summary is None and (failure := run.failure()):
        notes.append(f"{path} failed: {failure}")
        return replace(run, score=FAILED)
    if summary is None:
        steps = pruned_at(path)
        notes.append(f"left out {path}: " + (f"it was pruned at step {steps:,}." if steps else "it has not finished."))
    elif metric not in last:
        notes.append(f"left out {path}: it has no {metric}.")
    elif is_evaluation and (summary.eval_return is None or run.config.get("eval_episodes") == 0):
        notes.append(f"left out {path}: its final policy was not evaluated.")
    elif last[metric] is None or not math.isfinite(last[metric]):
        notes.append(f"{path} failed: its last {metric} is not finite.")
        return replace(run, score=FAILED)
    else:
        if is_evaluation and summary.eval_cut_episodes:
            notes.append(f"{path}: {summary.eval_cut_episodes} of its final episodes were cut at eval_max_steps.")
        steps = summary.learner_steps if run.config.get("dataset") else summary.env_steps
        return replace(run, score=last[metric], steps=steps)
    return run


def _has_ended(run: FoundRun) -> bool:
    return not math.isnan(run.score)


def _seed_scores(group: Group) -> np.ndarray:
    """Returns each seed's mean score. A seed has failed only if one of its runs has, and none has finished."""
    scores = []
    for repeats in by_seed(group):
        finished = [run.score for run in repeats if math.isfinite(run.score)]
        scores.append(np.mean(finished) if finished else FAILED if any(map(_has_ended, repeats)) else math.nan)
    return np.array(scores)


def _check_ranges(ranges: Mapping[str, Sequence[float]], sources: Sequence[str], tasks: int) -> None:
    for env, bounds in ranges.items():
        if env not in sources:
            raise TroupeError(f"a score range is given for {env}, on which no run is.{suggestion(env, sources)}")
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise TroupeError(f"the score range of {env} must be a low and a high score, as in {env}=[0,500].")
    if ranges and tasks == 1:
        raise TroupeError("score ranges put several environments on one scale, and these runs are all on one.")


def _cautions(tasks: Tasks) -> Iterator[str]:
    for task, groups in tasks.items():
        ended = {label: list(filter(_has_ended, group)) for label, group in groups.items()}
        for label, runs in ended.items():
            if len(runs) > len(by_seed(runs)):
                advice = "Runs with one seed were averaged; labels keep folders apart."
                yield f"on {task}, {label} has {describe_size(runs)}. {advice}"
            if len(groups) == 1 and len(tasks) > 1:
                yield f"{label} is alone on {task}, and scores on another environment are no match for it."
        for key in ("steps", "eval_max_steps", "eval_sample", "target_return"):
            if len({runs[0].config.get(key) or None for runs in ended.values()}) > 1:
                values = "; ".join(f"{runs[0].config.get(key)} for {label}" for label, runs in ended.items())
                yield f"on {task}, the groups were given different {key}: {values}."


def _rank(env: str, groups: Mapping[str, Sequence[Group]]) -> Ranking:
    """Ranks the labels in `groups`, which has each label's group on each environment."""
    scores = {label: [_seed_scores(group) for group in own] for label, own in groups.items()}
    standings = []
    for label in sorted(groups, key=lambda label: _sort_key(scores[label])):
        runs = [run for group in groups[label] for run in group if _has_ended(run)]
        steps = [run.steps for run in runs if run.steps is not None]
        ended = np.concatenate(known(scores[label])).tolist()
        standing = Standing(
            label=label,
            iqm=interquartile_mean(known(scores[label])),
            scores=ended,
            runs=[str(run.folder.path) for run in runs],
            steps=max(steps, default=None),
            fewest_steps=min(steps, default=None),
            failed=ended.count(FAILED),
            missing=sum(map(len, scores[label])) - len(ended),
        )
        standings.append(standing)
    return Ranking(env, standings, scores)


def _sort_key(scores: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """Sorts the best group first. A missing seed counts as failed, so no group leads on its survivors alone."""
    pooled = np.concatenate(fill_missing(scores, FAILED))
    finished = pooled[pooled != FAILED]
    return -float(trimmed_mean(pooled)), -len(finished) / len(pooled), -(finished.mean() if len(finished) else FAILED)


def _rank_overall(tasks: Tasks, ranges: Mapping[str, Sequence[float]], notes: list[str], sign: int) -> Ranking | None:
    """Ranks the groups that ran on every environment by their scaled scores, and adds to `notes`."""
    scaled: dict[str, list[Group]] = {}
    scales = []
    for task, groups in tasks.items():
        seen = [score for group in groups.values() for score in _seed_scores(group) if math.isfinite(score)]
        given = sorted(sign * each for each in ranges.get(next(iter(groups.values()))[0].source, ()))
        low, high = given or (min(seen, default=0), max(seen, default=1))
        scales.append(f"{sign * low:g} to {sign * high:g} on {task}")
        for label, group in groups.items():
            runs = [replace(run, score=(run.score - low) / ((high - low) or 1), steps=None) for run in group]
            scaled.setdefault(label, []).append(runs)
    everywhere = {label: scaled[label] for label in sorted(scaled) if len(scaled[label]) == len(tasks)}
    if len(everywhere) < (1 if ranges else 2):  # scaling one group by its own range would say nothing
        return None
    if partial := [label for label in scaled if label not in everywhere]:
        notes.append(f"not on every environment, and so not ranked across them: {'; '.join(partial)}.")
    notes.append(f"across environments, 0 to 1 stands for {'; '.join(scales)}.")
    if len({len(by_seed(filter(_has_ended, group))) for groups in everywhere.values() for group in groups}) > 1:
        notes.append("across environments, one with more seeds weighs more in the IQM.")
    return _rank(f"all {len(tasks)} environments, scaled", everywhere)
