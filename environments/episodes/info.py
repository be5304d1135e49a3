"""Reads numbers from `info`: whether an episode succeeded, and the keys that a run names."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.errors import suggestion, warn
from ..specs.checks import BadValueError, one_number

SUCCESS = "is_success"
_STEPS_UNTIL_A_WARNING = 1000
_LIKE_A_MISSPELLING = 0.8
_LARGEST = float(np.finfo(np.float32).max)

Info = Mapping[str, Any]
EpisodeInfo = dict[str, float]  # by the names of their metrics


class InfoReader:
    """Reads the named keys, and then success, from the steps of a batch of environments. NaN stands for absent.

    A key must come at every step, or at the last step of every episode and no other. One that never comes is an
    error, or if not `strict`, as in evaluation, is left out of the metrics.
    """

    def __init__(self, keys: Sequence[str], name: str, strict: bool = True) -> None:
        self._keys, self._name, self._is_strict = keys, name, strict
        # For each key, whether it comes at an episode's last step (True), and at the other steps (False).
        self._comes: dict[str, dict[bool, bool]] = {key: {} for key in keys}
        self._warned: set[str] = set()
        self._steps_by_row: dict[int, int] = {}
        self._has_read_success, self._bad_success = False, ""

    def read(self, row: int, info: Info, last: bool) -> list[float]:
        """Returns a number for each key, and then the success flag, from one step of environment `row`."""
        self._steps_by_row[row] = self._steps_by_row.get(row, 0) + 1
        return [self._value(row, key, info, last) for key in self._keys] + [self._success(info)]

    def _value(self, row: int, key: str, info: Info, last: bool) -> float:
        raw = look_up(info, key)
        comes, has_come = self._comes[key], raw is not None
        if comes.setdefault(last, has_come) != has_come or comes == {False: True, True: False}:
            raise BadValueError(
                f"info has '{key}' at some steps and not at others, and its value at those is unknown. Give it at "
                "every step, as 0 if it counts an event that did not happen, or only at every episode's last step"
            )
        if has_come:
            if (number := _as_number(raw)) is None:
                raise BadValueError(f"info['{key}'] is {raw!r:.60}, not one finite number")
            return number
        if not comes.get(True) and (last or self._steps_by_row[row] == _STEPS_UNTIL_A_WARNING):
            known = (suggestion(key, map(str, info)) or " Check its name.") if info else " It is empty."
            if not self._is_strict:
                self._warn(key, f"info has had no '{key}' so far, so evaluation leaves it out.{known}")
            elif last or difflib.get_close_matches(key, list(map(str, info)), cutoff=_LIKE_A_MISSPELLING):
                span = "a whole episode" if last else f"{_STEPS_UNTIL_A_WARNING:,} steps"
                raise BadValueError(f"info had no '{key}' in {span}.{known} If it is rare, give 0 elsewhere")
            else:
                self._warn(key, f"info has had no '{key}' so far. The run stops if an episode ends without it.{known}")
        return math.nan

    def _success(self, info: Info) -> float:
        raw = success_in(info)
        if raw is None or (isinstance(raw, float) and math.isnan(raw)):
            return math.nan
        if (number := _as_number(raw)) is None:
            self._bad_success = f"its success flag is {raw!r:.60}, not true or false"
        self._has_read_success |= number is not None
        if self._has_read_success and self._bad_success:  # that episode would count as a failure
            raise BadValueError(self._bad_success)
        if number is None and SUCCESS in info:
            self._warn(SUCCESS, f"{self._bad_success}, so there is no success_rate.")
        return math.nan if number is None else number

    def _warn(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warn(f"{self._name}: {message}")


def success_in(info: Info) -> Any:
    """Returns the success flag, or None. The mazes and Adroit tasks of gymnasium-robotics call it `success`."""
    flag = info.get(SUCCESS)
    return info.get("success") if flag is None else flag


def by_key(keys: Sequence[str], values: np.ndarray) -> dict[str, np.ndarray]:
    """Turns a batch of `InfoReader`'s rows into the dict that a loss gets."""
    return {key: np.nan_to_num(values[:, column]).astype(np.float32) for column, key in enumerate(keys)}


def mean_info(
    episodes: Sequence[EpisodeInfo], reports_success: bool = False, weights: Sequence[int] | None = None
) -> EpisodeInfo:
    """Averages over episodes. Where a sum or success is reported at all, an episode that lacks it counts as 0."""
    names = dict.fromkeys(name for episode in episodes for name in episode)
    means, weighted = {}, list(zip(episodes, weights or [1] * len(episodes), strict=True))
    for name in names | ({"success_rate": None} if episodes and reports_success else {}):
        counts_all = name == "success_rate" or name.startswith("info/")
        counted = [(episode.get(name, 0.0), weight) for episode, weight in weighted if counts_all or name in episode]
        values, counts = zip(*counted, strict=True)
        means[name] = float(np.average(values, weights=counts))
    return means


def row_of(info: Info, row: int) -> dict[str, Any]:
    """Returns one environment's part of a batch's info. gymnasium marks with `_KEY` the rows that have `KEY`."""
    own: dict[str, Any] = {}
    for key, column in info.items():
        is_mark = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_mark or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(column, Mapping):
            own[key] = row_of(column, row)
        elif isinstance(column, list | tuple) or np.ndim(column):
            own[key] = column[row] if row < len(column) else None
    return own


def look_up(info: Any, key: str) -> Any:
    """Returns a key's value, or None. `outer/inner` reaches into a nested dict."""
    if key in info:
        return info[key]
    outer, _, inner = key.partition("/")
    return look_up(info[outer], inner) if inner and isinstance(info.get(outer), Mapping) else None


def _as_number(raw: Any) -> float | None:
    number = raw if isinstance(raw, float | int) else one_number(raw)
    return float(number) if number is not None and abs(number) <= _LARGEST else None
