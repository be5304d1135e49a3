"""Checks an environment's observations and action masks, and copies them into the form that agents see."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .checks import BadValueError, find_problem
from .masks import plain_mask
from .spaces import MASK, Nest, Space, flatten, map_spaces, paths_of
from .spec import EnvironmentSpec

_OR_IGNORE = "To go without masks, add --action-masks ignore, or action_masks='ignore' in Python"


class ExtraAxisError(BadValueError):
    """A part of an observation has a leading axis that its space lacks, as in a batch."""


class ObservationReader:
    """Reads observations. It always copies, since an environment may write its next one into the same array."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self.spaces = spec.declared().observation
        self._spec, self._paths = spec, paths_of(self.spaces, "observation")
        self._expects_no_mask = spec.may_add_mask

    def read(self, raw: Any, batch: tuple[int, ...] = ()) -> Nest:
        """Returns the environment's own observation, or a batch of them with these leading axes."""
        return _read(self.spaces, self._paths, raw, batch)

    def read_mask(self, info: Mapping[str, Any], is_optional: bool = False) -> Nest:
        """Returns the mask in one environment's info, or None if the run has no mask beside its observations.

        A mask is optional where nothing depends on it, as after a termination. A missing one then allows everything.
        """
        raw = info.get(MASK)
        if raw is not None and self._expects_no_mask:
            raise BadValueError(
                "there is an action mask in info, but the run's dataset or first reset gave none, so forbidden actions "
                f"would be taken. Train where every reset gives the mask. {_OR_IGNORE}"
            )
        if not self._spec.adds_mask:
            return None
        if raw is not None:
            spaces = self._spec.observation[MASK]
            return _read(spaces, paths_of(spaces, MASK), plain_mask(raw), ())
        if not is_optional:
            raise BadValueError(
                f"the run masks its actions, and got no mask: info has no '{MASK}' here. Every reset and step needs "
                f"one, also at a time limit, which is bootstrapped from. {_OR_IGNORE}"
            )
        return allow_all(self._spec)


def allow_all(spec: EnvironmentSpec, *batch: int) -> Nest:
    """Returns a mask that allows every action."""
    return map_spaces(lambda space: np.ones((*batch, *space.shape), np.int32), spec.observation[MASK])


def pick_parts(spaces: Nest, raw: Any) -> Nest:
    """Returns the parts of an observation that the spaces keep. The kept parts of a tuple are a dict, by position."""
    if isinstance(spaces, dict):
        is_sequence = isinstance(raw, tuple | list)
        return {key: pick_parts(part, raw[int(key) if is_sequence else key]) for key, part in spaces.items()}
    if isinstance(spaces, tuple):
        return tuple(pick_parts(*pair) for pair in zip(spaces, raw, strict=True))
    return raw


def _read(spaces: Nest, paths: Nest, raw: Any, batch: tuple[int, ...]) -> Nest:
    if isinstance(spaces, Space):
        return _read_part(batch, spaces, paths, raw)
    try:
        return map_spaces(functools.partial(_read_part, batch), spaces, paths, pick_parts(spaces, raw))
    except (KeyError, IndexError, TypeError, ValueError):
        raise BadValueError(f"{raw!r:.60} does not consist of {', '.join(flatten(spaces, paths))}") from None


def _read_part(batch: tuple[int, ...], space: Space, path: str, raw: Any) -> np.ndarray:
    try:
        value = np.asarray(raw)
    except (TypeError, ValueError):
        value = np.array(None)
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
    return value.astype(space.observed_dtype)


def cannot_hold(path: str, space: Space, value: np.ndarray) -> str:
    """Says that casting the value to its space's type would change it."""
    found = f"{value.dtype} values from {value.min():g} to {value.max():g}"
    return f"{path} has {found}, which {space.dtype} cannot hold, but its space is {space}"
