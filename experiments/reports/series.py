"""Reads a run's metrics as curves of a few hundred points, however many rows it has logged."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder

_POINTS = 250


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    last: float  # as it was logged


def read_series(folder: RunFolder) -> dict[str, Series]:
    """Returns the finite values of each metric. Neighbouring rows are averaged if there are many."""
    columns = collections.defaultdict[str, tuple[list[float], list[float]]](lambda: ([], []))
    for row in read_rows(folder.metrics_file):
        for name, value in row.items():
            steps, values = columns[name]
            steps.append(row["steps"])
            values.append(value)
    series = {}
    for name, pair in columns.items():
        points = np.array(pair, float)
        if (points := points[:, np.isfinite(points[1])]).size:
            means = np.array([part.mean(axis=1) for part in np.array_split(points, min(_POINTS, points.shape[1]), 1)])
            series[name] = Series(means[:, 0], means[:, 1], float(points[1, -1]))
    return series


def across_seeds(seeds: Sequence[Series]) -> dict[str, np.ndarray]:
    """Returns the mean and the range of several curves, each of which counts as far as it goes."""
    steps = max(seeds, key=lambda each: each.steps[-1]).steps
    values = np.array([np.interp(steps, each.steps, each.values, right=np.nan) for each in seeds])
    return {"steps": steps, "mean": np.nanmean(values, 0), "low": np.nanmin(values, 0), "high": np.nanmax(values, 0)}
