"""What `compare` found, as text, Markdown or JSON."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .estimates import Estimate

FORMAT_VERSION = 1
_MOST_GROUPS_WITH_ALL_PAIRS = 4
Cells = list[list[str]]


class Standing(NamedTuple):
    label: str
    iqm: Estimate
    scores: list[float]  # one for each seed
    runs: list[str]
    steps: int | None  # that each run was given; None across environments


class Contest(NamedTuple):
    first: str
    second: str
    chance: Estimate  # that a run of the first scores above one of the second


class Ranking(NamedTuple):
    env: str
    groups: list[Standing]  # the highest first
    pairs: list[Contest]


@dataclass(frozen=True)
class Comparison:
    """A ranking for each environment, and `overall` for groups that ran on all of them. Its text is their tables."""

    metric: str
    environments: list[Ranking]
    overall: Ranking | None
    notes: list[str]  # runs that were left out, and reasons for care

    def __str__(self) -> str:
        return self._render(str, text_table, "note: {}".format)

    def markdown(self) -> str:
        """The same tables in Markdown."""
        return self._render(lambda title: f"**{_escape(title)}**", _markdown_table, lambda note: f"- {_escape(note)}")

    def json(self) -> str:
        """One JSON object with these fields, and every pair of groups."""
        return json.dumps({"format": FORMAT_VERSION, **_as_plain(vars(self))}, allow_nan=False)

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def _render(self, title: Callable[[str], str], table: Callable[[Cells], str], note: Callable[[str], str]) -> str:
        blocks = []
        for ranking in [*self.environments, *([self.overall] if self.overall else [])]:
            blocks += [title(f"{ranking.env}: {self.metric}"), table(_standings(ranking.groups))]
            blocks += [table(_contests(ranking))] if ranking.pairs else []
        return "\n\n".join([*blocks, *(["\n".join(map(note, self.notes))] if self.notes else [])])


def _standings(groups: Sequence[Standing]) -> Cells:
    largest = max(abs(group.iqm.value) for group in groups) or 1
    decimals = max(3 - math.floor(math.log10(max(largest, 1e-9))), 0) if largest >= 1 or largest < 0.1 else 3
    rows = [["group", "seeds", "runs", "steps", "IQM", "95% interval"]]
    for group in groups:
        steps = "" if group.steps is None else f"{group.steps:,}"
        rows.append([group.label, str(len(group.scores)), str(len(group.runs)), steps, *_show(group.iqm, decimals)])
    return rows if groups[0].steps is not None else [[row[0], row[2], *row[4:]] for row in rows]


def _contests(ranking: Ranking) -> Cells:
    is_few = len(ranking.groups) <= _MOST_GROUPS_WITH_ALL_PAIRS
    shown = [pair for pair in ranking.pairs if is_few or pair.first == ranking.groups[0].label]
    header = ["a run of", "beats one of", "chance", "95% interval"]
    return [header, *([pair.first, pair.second, *_show(pair.chance, 2)] for pair in shown)]


def _show(estimate: Estimate, decimals: int) -> list[str]:
    value, low, high = (None if number is None else f"{number:,.{decimals}f}" for number in estimate)
    return [str(value), "needs 2 seeds" if low is None else f"{low} to {high}"]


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
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _as_plain(part) for key, part in value.items()}
    return [*map(_as_plain, value)] if isinstance(value, list) else value
