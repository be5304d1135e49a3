"""A population's history, read from its members' folders."""

import bisect
from collections.abc import Sequence
from typing import Any

from ...runtime.errors import TroupeError
from ..storage.changes import Change, read_changes
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from .matches import AGAINST_MEMBERS, read_scores
from .ranking import Ranking
from .search_space import Values

Generation = dict[str, Any]  # docs/populations.md lists its keys
Member = dict[str, Any]  # one of a generation's `members`


def values_at(folder: RunFolder, first: Values, steps: int) -> Values:
    """The searched values with which a member went on from a step. It began with `first`."""
    copies = [each for each in read_changes(folder) if each.copied and each.steps <= steps]
    return dict(copies[-1].after) if copies else first


def read_generations(
    folders: Sequence[RunFolder], first_values: Sequence[Values], pauses: Sequence[Sequence[int]], ranking: Ranking
) -> list[Generation]:
    """A generation for each pause, which is given as the steps at which it was due and those that it came at."""
    members = [_read_member(*each, pauses, ranking) for each in zip(folders, first_values, strict=True)]
    return [
        {"until": until, "steps": steps, "members": [each[index] for each in members]}
        for index, (until, steps) in enumerate(pauses)
    ]


def ancestors(generations: Sequence[Generation], member: int) -> list[int]:
    """For each generation, the member that trained what this one ends with."""
    line = [member]
    for generation in reversed(generations[:-1]):
        line.append(generation["members"][line[-1]].get("copies", line[-1]))
    return line[::-1]


def _read_member(folder: RunFolder, values: Values, pauses: Sequence[Sequence[int]], ranking: Ranking) -> list[Member]:
    rows, changes = list(read_rows(folder.metrics_file)), read_changes(folder)
    logged, in_matches = [row["steps"] for row in rows], read_scores(folder, AGAINST_MEMBERS)
    copies, resumed = [each for each in changes if each.copied], [each for each in changes if each.by == "resume"]
    history, after = [], -1
    for until, steps in pauses:
        member: Member = {"values": values, "score": None}
        start, end = bisect.bisect_right(logged, after), bisect.bisect_left(logged, until)
        if copies and copies[0].steps <= steps:
            member |= _replaced(copy := copies.pop(0))
            values = dict(copy.after)
        elif resumed and resumed[0].steps < until:
            member["failure"] = f"it was resumed with other settings at step {resumed[0].steps:,}."
        elif end == len(rows):
            member["failure"] = folder.read_failure() or f"it has not reached step {until:,}."
        elif until in in_matches:
            member["score"] = in_matches[until]
        else:
            try:
                member["score"] = ranking.score_rows(rows[start : end + 1], after)
            except TroupeError as error:
                member["failure"] = str(error)
        history.append(member)
        after = steps
    return history


def _replaced(copy: Change) -> Member:
    return {**(copy.replaced or {}), "copies": int(str(copy.copied).removeprefix("member-")), "next": copy.after}
