"""Draws a report's charts with Bokeh. Titles and legends are left to the page, which escapes their text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import bokeh.embed
import bokeh.plotting
import bokeh.resources
import numpy as np
from bokeh.models import ColumnDataSource, HoverTool, NumeralTickFormatter

from .series import Series, across_seeds

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#444444")
_DASHES = ("dashed", "dotted", "dashdot")


class Chart(NamedTuple):
    title: str
    figure: Any
    legend: Sequence[tuple[str, str, str]] = ()  # each entry's text, colour and kind of line


def curves(title: str, lines: Mapping[str, Sequence[Series]], levels: Mapping[str, float], height: int) -> Chart:
    """Draws the mean and range of each line's seeds. A line's place in `lines` sets its colour."""
    figure, legend = _figure(height), []
    figure.xaxis.formatter = NumeralTickFormatter(format="0.[00]a")
    figure.xaxis.ticker.desired_num_ticks = 4
    for colour, (label, seeds) in zip(COLOURS, lines.items(), strict=False):
        if not seeds:
            continue
        source = ColumnDataSource(across_seeds(seeds))
        if len(seeds) > 1:
            figure.varea("steps", "low", "high", source=source, color=colour, alpha=0.15)
        drawn = [figure.line("steps", "mean", source=source, color=colour, line_width=2, name=label)]
        if len(source.data["steps"]) <= 20:
            drawn.append(figure.scatter("steps", "mean", source=source, color=colour, size=6, name=label))
        tips = [("run", "$name")] * (len(lines) > 1) + [("steps", "@steps{0,0}"), ("value", "@mean")]
        mode: Any = "vline" if len(drawn) == 1 and len(lines) == 1 else "mouse"
        figure.add_tools(HoverTool(renderers=drawn[-1:], tooltips=tips, mode=mode, visible=False))
        legend.append((label, colour, "solid"))
    end = max(each.steps[-1] for seeds in lines.values() for each in seeds)
    for place, (label, level) in enumerate(levels.items()):
        dashes: Any = _DASHES[place % len(_DASHES)]
        figure.line([0, end], [level, level], color="#777777", line_dash=dashes, line_width=1.5)
        legend.append((label, "#777777", dashes.replace("dashdot", "double")))
    return Chart(title, figure, legend if len(legend) > 1 else ())


def scores_against(title: str, points: Sequence[tuple[Any, float]]) -> Chart:
    """Draws a point for each pair of a setting's value and a score."""
    values, scores = zip(*points, strict=True)
    shown = [f"{each:.4g}" if isinstance(each, float) else str(each) for each in values]
    if all(type(each) in (int, float) for each in values):
        is_wide = min(values) > 0 and max(values) > 10 * min(values)
        figure = _figure(220, x_axis_type="log" if is_wide else "linear")
        ticks = np.unique((np.geomspace if is_wide else np.linspace)(min(values), max(values), 3)).tolist()
        figure.xaxis.ticker, figure.xaxis.major_label_overrides = ticks, {each: f"{each:.3g}" for each in ticks}
    else:
        values = tuple(f" {each} " for each in shown)  # Bokeh would read text between dollar signs as mathematics.
        figure = _figure(220, x_range=sorted(set(values)))
    source = ColumnDataSource({"x": list(values), "score": list(scores), "shown": shown})
    figure.scatter("x", "score", source=source, color=COLOURS[0], size=8, alpha=0.7)
    figure.add_tools(HoverTool(tooltips=[("value", "@shown"), ("score", "@score")], visible=False))
    return Chart(title, figure)


def embedded(charts: Sequence[Chart]) -> tuple[str, dict[str, str]]:
    """Returns the scripts that draw these charts, Bokeh's own included, and each figure's element by its id."""
    if not charts:
        return "", {}
    script, elements = bokeh.embed.components({each.figure.id: each.figure for each in charts})
    return bokeh.resources.Resources(mode="inline", components=["bokeh"]).render_js() + script, elements


def _figure(height: int, **options: Any) -> Any:
    """No tool for dragging is on at first, so that a finger scrolls the page."""
    figure: Any = bokeh.plotting.figure(
        height=height,
        sizing_mode="stretch_width",
        tools="box_zoom,pan,zoom_in,zoom_out,reset",
        toolbar_location="above",
        active_drag=None,
        **options,
    )
    figure.toolbar.logo, figure.outline_line_color = None, None
    figure.grid.grid_line_color, figure.axis.minor_tick_line_color = "#eeeeee", None
    figure.axis.axis_line_color = figure.axis.major_tick_line_color = "#bbbbbb"
    return figure
