"""Checks an environment's observations and action masks, and copies them into the form that agents see."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .checks import BadValueError, find_problem
from .masks import plain_mask
from .spaces import MASK, Nest, Space, by_path, map_spaces, unflatten
from .spec import EnvironmentSpec

_OR_IGNORE = "To go without masks, add --action-masks ignore, or action_masks='ignore' in Python"


class ExtraAxisError(BadValueError):
    """A part of an observation has a leading axis that its space lacks, as in a batch."""


class BadRowError(Exception):
    """The observation at place `args[0]` of a batch has the `BadValueError` in `args[1]`."""


class ObservationReader:
    """Reads observations. It always copies, since an environment may write its next one into the same array.

    For many single environments, it is much quicker to `copy` each observation, and to check them all with `stack`.
    """

    def __init__(self, spec: EnvironmentSpec) -> None:
        self.spaces, self._spec, self._expects_no_mask = spec.declared().observation, spec, spec.may_add_mask
        self._mask_spaces = spec.observation[MASK] if spec.adds_mask else None
        self._own_parts = list(by_path(self.spaces, "observation").items())
        self._mask_parts = list(by_path(self._mask_spaces, MASK).items()) if spec.adds_mask else []

    def read(self, raw: Any, batch: tuple[int, ...] = ()) -> Nest:
        """Returns the environment's own observation, or a batch of them with these leading axes."""
        return unflatten(self.spaces, _read(self._own_parts, _leaves(self.spaces, raw, "observation"), batch))

    def read_mask(self, info: Mapping[str, Any], is_optional: bool = False) -> Nest:
        """Returns the mask in one environment's info, or None if the run has no mask beside its observations.

        A mask is optional where nothing depends on it, as after a termination. A missing one then allows everything.
        """
        leaves = self._mask_leaves(info, is_optional)
        return unflatten(self._mask_spaces, _read(self._mask_parts, leaves, ())) if leaves else None

    def copy(self, raw: Any, info: Mapping[str, Any], is_mask_optional: bool = False) -> list[Any]:
        """Returns copies of the parts of one environment's observation and mask."""
        if type(raw) is np.ndarray and type(self.spaces) is Space and not self._mask_parts and MASK not in info:
            return [raw.copy()]  # This is all that the rest would do, and is quicker.
        return list(map(_copy, _leaves(self.spaces, raw, "observation") + self._mask_leaves(info, is_mask_optional)))

    def stack(self, rows: Sequence[list[Any]]) -> Nest:
        """Checks what `copy` returned, and joins it into a batch of observations with their masks."""
        parts = self._own_parts + self._mask_parts
        try:
            leaves = _read(parts, zip(*rows, strict=True), (len(rows),))
        except BadValueError:
            for place, row in enumerate(rows):
                try:
                    _read(parts, row, ())
                except BadValueError as error:
                    raise BadRowError(place, error) from None
            raise
        own = unflatten(self.spaces, leaves)
        if not self._mask_parts:
            return own
        return self._spec.with_mask(own, unflatten(self._mask_spaces, leaves[len(self._own_parts) :]))

    def _mask_leaves(self, info: Mapping[str, Any], is_optional: bool) -> list[Any]:
        raw = info.get(MASK)
        if raw is not None and self._expects_no_mask:
            raise BadValueError(
                "there is an action mask in info, but the run's dataset or first reset gave none, so forbidden actions "
                f"would be taken. Train where every reset gives the mask. {_OR_IGNORE}"
            )
        if not self._mask_parts:
            return []
        if raw is None and not is_optional:
            raise BadValueError(
                f"the run masks its actions, and got no mask: info has no '{MASK}' here. Every reset and step needs "
                f"one, also at a time limit, which is bootstrapped from. {_OR_IGNORE}"
            )
        return _leaves(self._mask_spaces, allow_all(self._spec) if raw is None else plain_mask(raw), MASK)


def allow_all(spec: EnvironmentSpec, *batch: int) -> Nest:
    """Returns a mask that allows every action."""
    return map_spaces(lambda space: np.ones((*batch, *space.shape), np.int32), spec.observation[MASK])


def pick_parts(spaces: Nest, raw: Any) -> Nest:
    """Returns the parts of an observation that the spaces keep. The kept parts of a tuple are a dict, by position."""
    return unflatten(spaces, _pick_leaves(spaces, raw, []))


def _pick_leaves(spaces: Nest, raw: Any, leaves: list[Any]) -> list[Any]:
    """Appends to `leaves` each part of an observation that the spaces keep, in order, and returns that list."""
    if isinstance(spaces, Space):
        leaves.append(raw)
    elif isinstance(spaces, dict):
        is_sequence = isinstance(raw, (tuple, list))
        for key in sorted(spaces):
            _pick_leaves(spaces[key], raw[int(key) if is_sequence else key], leaves)
    else:
        for part, value in zip(spaces, raw, strict=True):
            _pick_leaves(part, value, leaves)
    return leaves


def _leaves(spaces: Nest, raw: Any, root: str) -> list[Any]:
    try:
        return _pick_leaves(spaces, raw, [])
    except (KeyError, IndexError, TypeError, ValueError):
        raise BadValueError(f"{raw!r:.60} does not consist of {', '.join(by_path(spaces, root))}") from None


def _copy(raw: Any) -> Any:
    """Copies a part of an observation. A scalar needs no copy, and anything but numbers is kept for the error."""
    if type(raw) is np.ndarray:
        return raw.copy()
    if isinstance(raw, (int, float, np.generic)):
        return raw
    return value.copy() if (value := _as_array(raw)).dtype.kind in "biuf" else raw


def _as_array(raw: Any) -> np.ndarray:
    try:
        return np.asarray(raw)
    except (TypeError, ValueError):
        return np.array(None)


def _read(parts: Sequence[tuple[str, Space]], leaves: Iterable[Any], batch: tuple[int, ...]) -> list[np.ndarray]:
    return [_read_part(batch, space, path, leaf) for (path, space), leaf in zip(parts, leaves, strict=True)]


def _read_part(batch: tuple[int, ...], space: Space, path: str, raw: Any) -> np.ndarray:
    value = _as_array(raw)
    if value.dtype.kind not in "biuf":
        raise BadValueError(f"{path} is {raw!r:.60}, but its space is {space}")
    if value.shape != batch + space.shape:
        kind = ExtraAxisError if value.shape[1:] == space.shape else BadValueError
        raise kind(f"{path} has shape {value.shape}, but its space is {space}")
    if space.kind != "Box":
        if find_problem(value, space):
            raise BadValueError(f"{path} is {raw!r:.60}, but its space is {space}")
        return space.observe(value)
    if value.dtype != space.dtype and space.whole_range and find_problem(value, space):
        raise BadValueError(cannot_hold(path, space, value))
    return value.astype(space.observed_dtype, copy=not isinstance(raw, tuple))  # A tuple has been copied already.


def cannot_hold(path: str, space: Space, value: np.ndarray) -> str:
    """Says that casting the value to its space's type would change it."""
    found = f"{value.dtype} values from {value.min():g} to {value.max():g}"
    return f"{path} has {found}, which {space.dtype} cannot hold, but its space is {space}"
