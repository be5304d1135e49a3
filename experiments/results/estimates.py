"""Estimates how well agents do from few runs, with 95% intervals.

The estimates are those of "Deep RL at the Edge of the Statistical Precipice" (Agarwal et al., 2021). Scores come as
one array for each environment, with an entry for each seed.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

FAILED = -math.inf  # the score of a seed that failed, which loses to every other

_RESAMPLES = 2000
_TAIL = 0.025
_Z = statistics.NormalDist().inv_cdf(1 - _TAIL)


class Estimate(NamedTuple):
    """A value and its interval. `low` and `high` are None if there is only one seed, or if too many have failed."""

    value: float
    low: float | None
    high: float | None


def known(scores: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Leaves out the seeds that have no score, which are NaN."""
    return [each[~np.isnan(each)] for each in scores]


def fill_missing(scores: Sequence[np.ndarray], value: float) -> list[np.ndarray]:
    return [np.where(np.isnan(each), value, each) for each in scores]


def trimmed_mean(scores: np.ndarray) -> np.ndarray:
    """Averages the last axis without its lowest and highest quarter, each rounded down to whole runs."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(axis=-1)


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """Estimates the IQM of all scores. Each end of its interval is the farther of a t interval's and a bootstrap's.

    The bootstrap alone is much too narrow with few seeds. The t interval alone is blind to the trimmed scores, and so
    too narrow where some seeds learn and others do not.
    """
    pooled = np.concatenate(scores)
    value = float(trimmed_mean(pooled))
    if min(map(len, scores)) < 2 or value == FAILED:
        return Estimate(value, None, None)
    random = np.random.default_rng(0)
    resampled = trimmed_mean(np.hstack([random.choice(each, (_RESAMPLES, len(each))) for each in scores]))
    low, high = np.quantile(resampled, [_TAIL, 1 - _TAIL], method="nearest").tolist()
    margin = _trimmed_t_margin(scores)
    return Estimate(value, min(low, value - margin), max(high, value + margin))


def chance_of_beating(scores: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> Estimate:
    """Estimates how often a run scores above one of the others, averaged over the environments. A tie counts half.

    However scores are distributed, its variance is at most that of a share among as many trials as the smaller group
    has seeds. The interval is Wilson's for that many trials.
    """
    chance = statistics.fmean(
        ((own[:, None] > other).sum() + (own[:, None] == other).sum() / 2) / (len(own) * len(other))
        for own, other in zip(scores, others, strict=True)
    )
    if (seeds := min(map(len, [*scores, *others]))) < 2:
        return Estimate(chance, None, None)
    pull = _Z**2 / (seeds * len(scores))
    middle, margin = chance + pull / 2, math.sqrt(pull * chance * (1 - chance) + pull**2 / 4)
    return Estimate(chance, max((middle - margin) / (1 + pull), 0.0), min((middle + margin) / (1 + pull), 1.0))


def interval_of_mean(curves: np.ndarray) -> np.ndarray:
    """Returns both ends [2, T] of Student's t interval for the mean of curves [seeds, T]."""
    margin = t_quantile(len(curves) - 1) * curves.std(axis=0, ddof=1) / math.sqrt(len(curves))
    return curves.mean(axis=0) + np.stack([-margin, margin])


def interval_of_sample(values: Sequence[float]) -> Estimate:
    """Estimates the mean of independent values, with Student's t interval."""
    low, high = interval_of_mean(np.array(values)[:, None])[:, 0].tolist() if len(values) > 1 else (None, None)
    return Estimate(statistics.fmean(values), low, high)


def _trimmed_t_margin(scores: Sequence[np.ndarray]) -> float:
    """Returns half the width of Tukey and McLaughlin's interval, from the spread within each environment."""
    ordered = np.sort(np.concatenate(scores))
    count, cut = len(ordered), len(ordered) // 4
    winsorized = [np.clip(each, ordered[cut], ordered[-1 - cut]) for each in scores]
    squares, kept = sum(each.var() * len(each) for each in winsorized), count - 2 * cut
    degrees = (kept - 1) * (count - len(scores)) / (count - 1)  # each environment's own mean uses some up
    return t_quantile(degrees) * math.sqrt(squares / (kept * degrees))


def t_quantile(degrees_of_freedom: float) -> float:
    return float(scipy.special.stdtrit(degrees_of_freedom, 1 - _TAIL))
