"""Learning curves: a panel for each environment, a line for each agent, and a band across seeds."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from ...runtime.files import PathLike
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder

_POINTS = 200
_FORMATS = (".png", ".svg", ".pdf")
_SAME_EXPERIMENT = {"seed", "loggers", "log_every", "eval_every", "checkpoint_seconds", "keep_checkpoints"}


def plot(
    folders: PathLike | Sequence[PathLike], out: PathLike = "curves.png", *, metric: str = "episode_return"
) -> Path:
    """Draw the runs in or under `folders`. A line is the mean of its seeds, and its band their range."""
    path = Path(out)
    if path.suffix.lower() not in _FORMATS:
        raise TroupeError(f"a plot's name must end in {', '.join(_FORMATS)}, and {path.name} does not.")
    figures = import_extra("matplotlib.figure", "plot", "troupe plot")
    panels = curves(folders if isinstance(folders, list | tuple) else [folders], metric)  # type: ignore[list-item]
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = figures.Figure(figsize=(5 * columns, 3.4 * rows), layout="constrained")
    for index, (source, lines) in enumerate(sorted(panels.items()), start=1):
        axes = figure.add_subplot(rows, columns, index)
        for label, (steps, values) in sorted(lines.items()):
            seeds = f" ({len(values)} seeds)" if len(values) > 1 else ""
            (line,) = axes.plot(
                steps, values.mean(axis=0), label=_as_text(label + seeds), marker="." if steps[0] == steps[-1] else ""
            )
            axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=line.get_color(), alpha=0.2, lw=0)
        axes.set(title=_as_text(source), xlabel="steps", ylabel=_as_text(metric.replace("_", " ")))
        axes.xaxis.set_major_formatter(lambda steps, _: f"{steps / 1e6:g}M" if steps >= 1e6 else f"{steps / 1e3:g}k")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return path


def curves(folders: Sequence[PathLike], metric: str) -> dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """By environment and label: steps, and values [seeds, steps] as far as every seed got."""
    runs: dict[tuple[str, str], list[tuple[dict[str, Any], np.ndarray]]] = defaultdict(list)
    logged: set[str] = set()
    for folder in _find_runs(folders):
        config, rows = plain(folder.read_config().values), list(read_rows(folder.metrics_file))
        logged.update(*rows)
        if points := [(row["steps"], row[metric]) for row in rows if row.get(metric) is not None]:
            runs[str(config.get("env") or config.get("dataset")), config["agent"]].append((config, np.array(points)))
    if not runs:
        raise TroupeError(f"none of these runs has logged '{metric}'.{suggestion(metric, sorted(logged))}")
    panels: dict[str, dict[str, Any]] = defaultdict(dict)
    for (source, agent), members in runs.items():
        # Runs that differ in more than their seed are not averaged.
        first = members[0][0]
        differing = [
            key
            for key in first
            if key not in _SAME_EXPERIMENT and any(each.get(key) != first[key] for each, _ in members)
        ]
        groups = defaultdict(list)
        for config, series in members:
            groups[" ".join([agent, *(f"{key}={config.get(key)}" for key in differing)])].append(series)
        for label, seeds in groups.items():
            end = min(each[-1, 0] for each in seeds)
            steps = np.linspace(min(max(each[0, 0] for each in seeds), end), end, _POINTS)
            panels[source][label] = steps, np.array([np.interp(steps, *each.T) for each in seeds])
    return panels


def _find_runs(folders: Sequence[PathLike]) -> list[RunFolder]:
    found: set[Path] = set()
    for folder in map(Path, folders):
        if not (inside := {file.parent.resolve() for file in folder.rglob("metrics.jsonl")}):
            raise TroupeError(f"{folder} {'holds no run' if folder.exists() else 'does not exist'}.")
        found |= inside
    return [RunFolder(path) for path in sorted(found)]


def _as_text(text: str) -> str:
    """Matplotlib reads dollar signs as mathematics, and hides a label that starts with an underscore."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
