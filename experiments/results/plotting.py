"""Draws learning curves: a panel for each environment, a line for each group of runs, and a band across its seeds."""

import functools
import io
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ...configs.settings import Setting
from ...runtime.errors import TroupeError, import_extra, suggestion, warn
from ...runtime.files import PathLike, write_atomically
from ..storage.changes import read_changes
from ..storage.logs import read_rows
from .estimates import interval_of_mean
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
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Axis = Literal["steps", "time", "updates"]
Band = Literal["interval", "range", "none"]
_KEYS = {"steps": "steps", "time": "seconds", "updates": "learner_steps"}
_NEARLY_AS_FAR = {"steps": 0.9, "updates": 0.9, "time": 0.5}  # a run shorter than this share of the longest is named
_POINTS = 200
_FORMATS = (".png", ".svg", ".pdf")
_BANDS = {"interval": "its 95% confidence interval", "range": "the seeds' range"}
_DASHES = ("-", "--", ":", "-.")
_COLOURS = 10
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}
_PANEL_INCHES, _LEGEND_LINE_INCHES = (5.4, 3.4), 0.185
_LEGEND_CHARACTERS = 66  # that fit beneath a panel


class Curve(NamedTuple):
    x: np.ndarray
    values: np.ndarray  # [seeds, len(x)], as far as every run got
    size: str  # such as "3 seeds"
    changes: np.ndarray  # the places along x at which a run's hyperparameters changed


def plot(
    folders: Folders,
    out: PathLike = "curves.png",
    *,
    metric: str = "episode_return",
    x: Axis = "steps",
    smooth: float = 0.0,
    band: Band = "interval",
    labels: Sequence[str] = (),
    title: str | None = None,
    against: Any = (),
) -> Path:
    """Save `plot_figure`'s picture as PNG, SVG or PDF, and return the file's path."""
    path = Path(out)
    if path.suffix.lower() not in _FORMATS:
        raise TroupeError(f"a plot's name must end in {', '.join(_FORMATS)}, and {path.name} does not.")
    figure = plot_figure(
        folders, metric=metric, x=x, smooth=smooth, band=band, labels=labels, title=title, against=against
    )
    write_atomically(path, render(figure, path.suffix[1:].lower()), make_folder=True)
    return path


def plot_figure(
    folders: Folders,
    *,
    metric: str = "episode_return",
    x: Axis = "steps",
    smooth: float = 0.0,
    band: Band = "interval",
    labels: Sequence[str] = (),
    title: str | None = None,
    against: Any = (),
) -> "Figure":
    """Draw the runs in or under `folders` as a Matplotlib figure. A line is the mean of runs that differ only in seed.

    `smooth` is the width of a moving average, as a share of the line. `labels`, one for each folder, name lines
    and keep folders apart. `against` is `"random"`, a function or a list of them, whose mean is drawn as a level.
    """
    x, band = Setting("x", Axis, "steps").convert(x, "x"), Setting("band", Band, "interval").convert(band, "band")
    smooth = Setting("smooth", float, 0.0, {"at_least": 0, "at_most": 1}).convert(smooth, "smooth")
    figures = import_extra("matplotlib.figure", "plot", "troupe plot")
    folders, players = split_players(folders, against)
    panels = curves(folders, metric, x, smooth, labels)
    by_source = split_by(find_runs(folders)[0], lambda run: run.source) if players else {}
    names = sorted({label for lines in panels.values() for label in lines}, key=_natural_order)
    names.sort(key=lambda name: [not f"{name} ".startswith(f"{label} ") for label in labels])  # the user's order
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    figure = figures.Figure(layout="constrained")
    legend_lines = [0] * math.ceil(len(panels) / columns)
    for index, (source, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(len(legend_lines), columns, index + 1)
        axes.set(title=as_text(source, 48), ylabel=as_text(metric.replace("_", " "), 36))
        _draw(axes, lines, names, x, band)
        if players:
            _draw_baselines(axes, players, by_source[source], metric)
        legend_lines[index // columns] = max(legend_lines[index // columns], _add_legend(axes))
    width, height = _PANEL_INCHES
    figure.set_size_inches(width * columns, height * len(legend_lines) + _LEGEND_LINE_INCHES * (sum(legend_lines) + 2))
    if title:
        figure.suptitle(as_text(title, 48 * columns))
    if caption := _caption([curve for lines in panels.values() for curve in lines.values()], band, smooth):
        figure.supxlabel(textwrap.fill(caption, 80 * columns), fontsize="small", color="0.35")
    figure._repr_png_ = functools.partial(render, figure, "png")  # so that a notebook shows it without pyplot
    return figure


def curves(
    folders: Folders, metric: str, x: Axis = "steps", smooth: float = 0.0, labels: Sequence[str] = ()
) -> dict[str, dict[str, Curve]]:
    """Returns each group's curve, by environment and label. It warns of runs that are left out or cut a line short."""
    runs, notes = find_runs(folders, labels)
    points, changes, logged = {}, {}, set[str]()
    for run in runs:
        rows = list(read_rows(run.folder.metrics_file))
        logged.update(*rows)
        pairs = np.array([(row.get(_KEYS[x]), row.get(metric)) for row in rows], float).reshape(-1, 2)
        if len(finite := pairs[np.isfinite(pairs).all(axis=1)]):
            places = np.array([(0, 0), *((row["steps"], row[_KEYS[x]]) for row in rows if _KEYS[x] in row)], float)
            points[run], changes[run] = finite, np.interp([each.steps for each in read_changes(run.folder)], *places.T)
        else:
            notes.append(f"left out {run.folder.path}: it has logged no {metric}.")
        if failure := run.failure():
            notes.append(f"{run.folder.path} failed: {failure}")
    if not points:
        raise TroupeError(f"none of these runs has logged '{metric}'.{suggestion(metric, sorted(logged - {metric}))}")
    panels: dict[str, dict[str, Curve]] = {}
    for source, members in split_by(runs, lambda run: run.source).items():
        for label, group in group_runs(members, points.__contains__).items():
            panels.setdefault(source, {})[label] = _curve(group, points, changes, smooth)
            ends = sorted((points[run][-1, 0], run.folder.path) for run in group if run in points)
            if ends[0][0] < _NEARLY_AS_FAR[x] * ends[-1][0]:
                notes.append(f"{ends[0][1]} cuts the line of {label} short, at {ends[0][0]:,.0f} {_KEYS[x]}.")
    for note in notes:
        warn(note)
    return panels


def _curve(
    group: Group, points: Mapping[FoundRun, np.ndarray], changes: Mapping[FoundRun, np.ndarray], smooth: float
) -> Curve:
    drawn = [run for run in group if run in points]
    start = max(points[run][0, 0] for run in drawn)
    end = max(min(points[run][-1, 0] for run in drawn), start)  # a run that ended earlier counts with its last value
    grid = np.linspace(start, end, _POINTS if start < end else 1)
    on_grid = {run: np.interp(grid, points[run][:, 0], _moving_average(points[run], smooth * end)) for run in drawn}
    values = np.array([np.mean([on_grid[run] for run in repeats], axis=0) for repeats in by_seed(drawn)])
    seeds = by_seed(group)
    size = describe_size(drawn) if len(values) == len(seeds) else f"{len(values)} of {len(seeds)} seeds"
    failed = sum(all(run.failure() for run in repeats) for repeats in seeds)
    marks = np.unique(np.concatenate([changes[run] for run in drawn]))
    return Curve(grid, values, f"{size}, {failed} failed" if failed else size, marks[marks <= end])


def _moving_average(points: np.ndarray, width: float) -> np.ndarray:
    """Averages over a centred window, so that the line does not lag."""
    x, values = points.T
    first, after = np.searchsorted(x, x - width / 2, "left"), np.searchsorted(x, x + width / 2, "right")
    totals = np.concatenate([[0], np.cumsum(values)])
    return (totals[after] - totals[first]) / (after - first) if width else values


def _draw(axes: "Axes", lines: Mapping[str, Curve], names: Sequence[str], x: Axis, band: Band) -> None:
    """Draws one panel. A label's place in `names` sets its colour and dashes, so they are the same in every panel."""
    end = max(curve.x[-1] for curve in lines.values())
    unit = next((name for name, seconds in _TIME_UNITS.items() if end >= 3 * seconds), "seconds")
    scale = _TIME_UNITS[unit] if x == "time" else 1
    for label in sorted(lines, key=names.index):
        (grid, values, size, changes), place = lines[label], names.index(label)
        at, mean = grid / scale, values.mean(axis=0)
        colour, dashes = f"C{place % _COLOURS}", _DASHES[place // _COLOURS % len(_DASHES)]
        text = as_text(f"{label} ({size})", _LEGEND_CHARACTERS)
        axes.plot(at, mean, label=text, color=colour, linestyle=dashes, marker="o" if len(at) == 1 else "")
        if len(changes):
            heights = np.interp(changes, grid, mean)
            axes.scatter(changes / scale, heights, s=22, marker="D", c=colour, edgecolors="white", zorder=3)
        if band != "none" and len(values) > 1:
            low, high = interval_of_mean(values) if band == "interval" else (values.min(axis=0), values.max(axis=0))
            if len(at) == 1:
                axes.vlines(at, low, high, color=colour, alpha=0.5)
            else:
                axes.fill_between(at, low, high, color=colour, alpha=0.2 if len(lines) <= 5 else 0.08, linewidth=0)
    axes.set_xlabel(f"{unit} of training" if x == "time" else x)
    if x != "time":
        axes.xaxis.set_major_formatter(short_number)
    axes.grid(alpha=0.3)


def _draw_baselines(axes: "Axes", players: Sequence[Any], runs: Group, metric: str) -> None:
    if len({repr([run.config.get(key) for key in ("env_args", "eval_env_args")]) for run in runs}) > 1:
        raise TroupeError(
            f"the runs on {runs[0].source} differ in env_args, so no one level suits them all. Name fewer."
        )
    for place, (name, score, _) in enumerate(baselines_of(players, runs[0], metric)):
        dashes = _DASHES[1 + place % (len(_DASHES) - 1)]
        axes.axhline(score.value, label=as_text(name, _LEGEND_CHARACTERS), color="0.25", linestyle=dashes, linewidth=1)


def _add_legend(axes: "Axes") -> int:
    """Puts the legend beneath the panel, where it covers nothing, and returns its height in lines of text."""
    texts = [str(line.get_label()) for line in axes.get_lines()]
    handle = 10  # the width of a line's sample and the gaps, in characters
    columns = max((_LEGEND_CHARACTERS + handle) // (max(map(len, texts)) + handle), 1)
    transforms = import_extra("matplotlib.transforms", "plot", "troupe plot")
    below_the_label = transforms.offset_copy(axes.transAxes, axes.figure, y=-34, units="points")
    legend = axes.legend(loc="upper center", ncols=columns, fontsize="small", frameon=False)
    legend.set_bbox_to_anchor((0.5, 0), below_the_label)
    return math.ceil(sum(text.count("\n") + 1 for text in texts) / columns)


def _caption(lines: Sequence[Curve], band: Band, smooth: float) -> str:
    has_seeds = any(len(curve.values) > 1 for curve in lines)
    parts = ["Lines: the mean over seeds."] if has_seeds else []
    parts += [f"Bands: {_BANDS[band]}."] if has_seeds and band != "none" else []
    parts += ["Diamonds: a change of settings."] if any(len(curve.changes) for curve in lines) else []
    return " ".join(parts + ([f"Smoothed over {100 * smooth:g}% of each line."] if smooth else []))


def render(figure: "Figure", kind: str) -> bytes:
    file = io.BytesIO()
    with import_extra("matplotlib", "plot", "troupe plot").rc_context({"pdf.fonttype": 42}):  # journals refuse Type 3
        figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()


def short_number(value: float, _: Any) -> str:
    scale, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= pair[0]), (1, ""))
    return f"{value / scale:g}{suffix}"


def _natural_order(label: str) -> list[Any]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def as_text(text: str, width: int) -> str:
    """Wraps and escapes a label. Matplotlib reads `$` as mathematics, and hides a label that starts with `_`."""
    wrapped = textwrap.fill(text, width, break_on_hyphens=False)
    return (" " if text.startswith("_") else "") + wrapped.replace("$", r"\$")
