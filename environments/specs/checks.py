"""Finds values that a run must not learn from. The same rule serves the host and compiled code."""

from typing import Any

import numpy as np

from .spaces import Space

PROBLEMS = ("is not whole", "is too small", "is too large", "is infinite", "is NaN")  # the last that holds is named
_NOT_WHOLE, _TOO_SMALL, _TOO_LARGE, _INFINITE, _NAN = range(1, len(PROBLEMS) + 1)


class BadValueError(Exception):
    """An environment gave a value that cannot be used. Whoever catches this adds which environment it was."""


def find_problem(value: Any, space: Space | None = None, xp: Any = np) -> Any:
    """Returns what is wrong with an array, as a position in `PROBLEMS` counted from 1, or 0 if nothing is."""
    whole, is_float = space.whole_range if space else None, value.dtype.kind not in "biu"
    found = {}
    if whole and is_float:
        found[_NOT_WHOLE] = xp.floor(value) != value
    if whole and (is_float or xp is np or not _always_within(value.dtype, *whole)):
        low, high = (bound if xp is np else np.clip(bound, -(2**31), 2**31 - 1).astype(np.int32) for bound in whole)
        found |= {_TOO_SMALL: value < low, _TOO_LARGE: value > high}
    if is_float:
        found |= {_INFINITE: xp.abs(value) > np.finfo(np.float32).max, _NAN: xp.isnan(value)}
    if xp is np and not any(map(np.count_nonzero, found.values())):  # This saves the host most of the work.
        return 0
    problems = xp.zeros((), xp.int32)
    for problem, is_there in found.items():
        problems = xp.where(is_there, problem, problems)
    return problems.max(initial=0)


def explain(problem: int, name: str, space: Space | None = None) -> str:
    """Puts a result of `find_problem` into words."""
    if problem >= _INFINITE:
        return f"{name} {PROBLEMS[problem - 1]}"
    return f"{name} has a value that {PROBLEMS[problem - 1]} for its space, {space}"


def one_number(raw: Any) -> float | None:
    """Returns a number, truth value or array of one entry as a float. Anything else gives None."""
    if isinstance(raw, (float, bool, np.floating, np.bool_)):  # These are the usual ones, and need no array.
        return float(raw)
    try:
        value = np.asarray(raw)
    except (TypeError, ValueError):
        return None
    return float(value.item()) if value.size == 1 and value.dtype.kind in "biuf" else None


def _always_within(dtype: np.dtype, low: np.ndarray, high: np.ndarray) -> bool:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool((low <= least).all() and (high >= most).all())
