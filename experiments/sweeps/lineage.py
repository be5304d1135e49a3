"""Draws a population's scores and settings over time, and the line that led to the best."""

from collections.abc import Sequence
from typing import Any

from ...runtime.errors import import_extra
from ..results.plotting import as_text, render, short_number
from .ranking import Ranking
from .search_space import SearchSpace

_OTHERS = {"color": "0.65", "linewidth": 0.9, "zorder": 1}
_BEST = {"color": "C3", "linewidth": 2.2, "zorder": 3}


def draw_lineage(
    generations: Sequence[dict[str, Any]], line: Sequence[int], ranking: Ranking, space: SearchSpace
) -> bytes:
    """Return the picture as PNG. `line` has the best member's ancestor in each generation."""
    figures = import_extra("matplotlib.figure", "sweep", "a population's picture")
    figure = figures.Figure(figsize=(8, 3.4 + 1.9 * len(space.fields)), layout="constrained")
    scores, *panels = figure.subplots(1 + len(space.fields), sharex=True, height_ratios=[2] + [1] * len(space.fields))
    for index, generation in enumerate(generations):
        before = generations[index - 1] if index else None
        start, end = before["steps"] if before else 0, generation["steps"]
        for number, member in enumerate(generation["members"]):
            style = _BEST if number == line[index] else _OTHERS
            source = before["members"][number].get("copies", number) if before else number
            parent: dict[str, Any] = (
                before["members"][source] if before else {"score": None, "values": member["values"]}
            )
            if "failure" in parent:
                continue
            dashes = "-" if source == number else "--"
            scores.plot([start, end], [parent["score"], member["score"]], dashes, marker=".", **style)
            for axes, name in zip(panels, space.fields, strict=True):
                values = [parent["values"][name], *[member["values"][name]] * 2]
                axes.plot([start, start, end], values, dashes, **style)
            if "failure" in member:
                scores.plot([end], [0.03], "kx", transform=scores.get_xaxis_transform())
    scores.set_ylabel(as_text(ranking.title, 36))
    scores.set_title(f"Red: member {line[-1]} and its ancestors. Dashed: a copy. Cross: a failure.", fontsize="medium")
    for axes, name in zip(panels, space.fields, strict=True):
        axes.set(ylabel=as_text(name, 20), yscale="log" if space.is_log(name) else "linear")
    panels[-1].set_xlabel("steps")
    panels[-1].xaxis.set_major_formatter(short_number)
    return render(figure, "png")
