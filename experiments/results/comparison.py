"""Holds the result of `compare`, and writes it as text, Markdown or JSON."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .estimates import FAILED, Estimate, chance_of_beating, fill_missing, known

FORMAT_VERSION = 2
_MOST_GROUPS_WITH_ALL_PAIRS = 4
Cells = list[list[str]]


class Standing(NamedTuple):
    label: str
    iqm: Estimate
    scores: list[float]  # one for each seed that ended; -inf if it failed
    runs: list[str]
    steps: int | None  # the most that a finished run took; None across environments
    fewest_steps: int | None
    failed: int  # seeds
    missing: int  # seeds that have a run but no score, such as those still under way


class Contest(NamedTuple):
    first: str
    second: str
    chance: Estimate  # that a run of the first scores better than one of the second


class Baseline(NamedTuple):
    """The score of a function or of random play, beside which runs are compared."""

    name: str
    score: Estimate  # the mean over episodes
    episodes: int


@dataclass(frozen=True)
class Ranking:
    env: str
    groups: list[Standing]  # the best first
    _scores: Mapping[str, Sequence[np.ndarray]] = field(repr=False, compare=False)  # by label; NaN for a missing seed
    baselines: Sequence[Baseline] = ()

    @functools.cached_property
    def pairs(self) -> list[Contest]:
        """The contest of every group with each group below it."""
        return [self.contest(first.label, second.label) for first, second in itertools.combinations(self.groups, 2)]

    def contest(self, first: str, second: str) -> Contest:
        """Compares the groups with these labels. The interval holds however their missing seeds turn out."""
        own, others = self._scores[first], self._scores[second]
        chance = chance_of_beating(known(own), known(others))
        if chance.low is not None and np.isnan(np.concatenate([*own, *others])).any():
            worst = chance_of_beating(fill_missing(own, FAILED), fill_missing(others, math.inf))
            best = chance_of_beating(fill_missing(own, math.inf), fill_missing(others, FAILED))
            chance = Estimate(chance.value, worst.low, best.high)
        return Contest(first, second, chance)


@dataclass(frozen=True)
class Comparison:
    """A ranking for each environment, and `overall` for groups that ran on all of them. Its text is their tables."""

    metric: str
    environments: list[Ranking]
    overall: Ranking | None
    notes: list[str]  # runs that failed or were left out, and reasons for care
    lower_is_better: bool = False

    def __str__(self) -> str:
        return self._render(str, text_table, "note: {}".format)

    def markdown(self) -> str:
        """Returns the same tables in Markdown."""
        return self._render(lambda title: f"**{_escape(title)}**", _markdown_table, lambda note: f"- {_escape(note)}")

    def json(self) -> str:
        """Returns one JSON object with these fields, and every pair of groups. A failure's -inf is null."""
        fields = {key: value for key, value in vars(self).items() if value is not False}
        return json.dumps({"format": FORMAT_VERSION, **_as_plain(fields)}, allow_nan=False)

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def _render(self, title: Callable[[str], str], table: Callable[[Cells], str], note: Callable[[str], str]) -> str:
        blocks = []
        for ranking in [*self.environments, *([self.overall] if self.overall else [])]:
            is_reversed = self.lower_is_better and ranking is not self.overall
            heading = f"{ranking.env}: {self.metric}" + (", where lower is better" if is_reversed else "")
            blocks += [title(heading), table(_standings(ranking.groups))]
            blocks += [table(_baselines(ranking, self.lower_is_better))] if ranking.baselines else []
            blocks += [table(_contests(ranking))] if len(ranking.groups) > 1 else []
        return "\n\n".join([*blocks, *(["\n".join(map(note, self.notes))] if self.notes else [])])


def _decimals(groups: Sequence[Standing]) -> int:
    largest = max((abs(group.iqm.value) for group in groups if group.iqm.value != FAILED), default=0) or 1
    return max(3 - math.floor(math.log10(max(largest, 1e-9))), 0) if largest >= 1 or largest < 0.1 else 3


def _standings(groups: Sequence[Standing]) -> Cells:
    decimals = _decimals(groups)
    rows = [["group", "seeds", "runs", "failed", "steps", "IQM", "95% interval"]]
    for group in groups:
        seeds = f"{len(group.scores)} of {len(group.scores) + group.missing}" if group.missing else len(group.scores)
        steps = " to ".join(f"{n:,}" for n in dict.fromkeys([group.fewest_steps, group.steps]) if n is not None)
        rows.append(
            [group.label, *map(str, [seeds, len(group.runs), group.failed]), steps, *_show(group.iqm, decimals)]
        )
    has_steps = any(group.steps is not None for group in groups)
    is_shown = {
        "seeds": has_steps or any(group.missing for group in groups),
        "failed": any(group.failed for group in groups),
        "steps": has_steps,
    }
    return [[cell for name, cell in zip(rows[0], row, strict=True) if is_shown.get(name, True)] for row in rows]


def _baselines(ranking: Ranking, lower_is_better: bool) -> Cells:
    rows, sign = [["against", "episodes", "mean", "95% interval", "seeds that beat it"]], -1 if lower_is_better else 1
    for name, score, episodes in ranking.baselines:
        wins = {
            group.label: sum(each != FAILED and sign * (each - score.value) > 0 for each in group.scores)
            for group in ranking.groups
        }
        beaten = "; ".join(f"{wins[group.label]} of {len(group.scores)} for {group.label}" for group in ranking.groups)
        rows.append([name, str(episodes), *_show(score, _decimals(ranking.groups)), beaten])
    return rows


def _contests(ranking: Ranking) -> Cells:
    first, *others = (group.label for group in ranking.groups)
    is_few = len(ranking.groups) <= _MOST_GROUPS_WITH_ALL_PAIRS
    shown = ranking.pairs if is_few else [ranking.contest(first, other) for other in others]
    header = ["a run of", "beats one of", "chance", "95% interval"]
    return [header, *([pair.first, pair.second, *_show(pair.chance, 2)] for pair in shown)]


def _show(estimate: Estimate, decimals: int) -> list[str]:
    value, low, high = ("failed" if each == FAILED else f"{each or 0:,.{decimals}f}" for each in estimate)
    return [value, f"{low} to {high}" if estimate.low is not None else "" if value == "failed" else "needs 2 seeds"]


def text_table(rows: Cells) -> str:
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _markdown_table(rows: Cells) -> str:
    header, *body = (f"| {' | '.join(map(_escape, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _escape(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _as_plain(value: Any) -> Any:
    if isinstance(value, Ranking):
        value = {"env": value.env, "groups": value.groups, "pairs": value.pairs} | (
            {"baselines": list(value.baselines)} if value.baselines else {}
        )
    elif isinstance(value, float):
        return None if value == FAILED else value
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _as_plain(part) for key, part in value.items()}
    return [*map(_as_plain, value)] if isinstance(value, list) else value
