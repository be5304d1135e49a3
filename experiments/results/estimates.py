"""Statistics for few runs, after "Deep RL at the Edge of the Statistical Precipice" (Agarwal et al., 2021).

Scores come as one array for each environment, with an entry for each seed. An interval is the middle 95% of a
stratified bootstrap: the seeds of each environment are drawn again, with replacement.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 20_000
_PERCENTILES = (2.5, 97.5)


class Estimate(NamedTuple):
    """`low` and `high` are None where there is only one seed to draw."""

    value: float
    low: float | None
    high: float | None


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of all scores but the lowest and the highest quarter, each rounded down to whole runs."""

    def trimmed_mean(values: np.ndarray) -> np.ndarray:
        cut = values.shape[-1] // 4
        return np.sort(values)[..., cut : values.shape[-1] - cut].mean(axis=-1)

    random = np.random.default_rng(0)
    resampled = np.concatenate([random.choice(each, (_RESAMPLES, len(each))) for each in scores], axis=1)
    return _estimate(trimmed_mean(np.concatenate(scores)), trimmed_mean(resampled), scores)


def chance_of_beating(scores: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> Estimate:
    """How often a run scores above one of the others, where a tie counts half, averaged over the environments."""
    random, chances, resampled = np.random.default_rng(0), [], []
    for own, other in zip(scores, others, strict=True):
        wins = (np.sign(own[:, None] - other) + 1) / 2
        chances.append(wins.mean())
        resampled.append(((_shares(len(own), random) @ wins) * _shares(len(other), random)).sum(axis=1))
    return _estimate(np.mean(chances), np.mean(resampled, axis=0), [*scores, *others])


def interval_of_mean(curves: np.ndarray) -> np.ndarray:
    """The low and the high end [2, T] for the mean of curves [seeds, T]."""
    return np.percentile(_shares(len(curves), np.random.default_rng(0)) @ curves, _PERCENTILES, axis=0)


def _shares(count: int, random: np.random.Generator) -> np.ndarray:
    """[resamples, count]: the share of each resample that each seed makes up."""
    return random.multinomial(count, np.full(count, 1 / count), _RESAMPLES) / count


def _estimate(value: np.ndarray | np.floating, resampled: np.ndarray, samples: Sequence[np.ndarray]) -> Estimate:
    if min(map(len, samples)) < 2:
        return Estimate(float(value), None, None)
    return Estimate(float(value), *np.percentile(resampled, _PERCENTILES).tolist())
