"""Check what an environment gave as its observation, and copy it into the agent's form."""

from typing import Any

import numpy as np

from .checks import find_problem
from .masks import plain_mask
from .spaces import MASK, Nest, Space, by_path, map_spaces, paths_of
from .spec import EnvironmentSpec


class BadObservationError(Exception):
    """Its message names the part, and what is wrong with it."""


class ExtraAxisError(BadObservationError):
    """A part has a leading axis that its space lacks, as in a batch."""


class ObservationReader:
    """It always copies, since an environment may write its next observation into the same array."""

    def __init__(self, spaces: Nest, root: str = "observation") -> None:
        self._spaces, self._root, self._paths = spaces, root, paths_of(spaces, root)

    def read(self, raw: Any) -> Nest:
        if isinstance(self._spaces, Space):
            return _read_part(self._spaces, self._paths, raw)
        try:
            return map_spaces(_read_part, self._spaces, self._paths, pick_parts(self._spaces, raw))
        except (KeyError, IndexError, TypeError, ValueError):
            expected = ", ".join(by_path(self._spaces, self._root))
            raise BadObservationError(f"the {self._root} {raw!r:.60} does not consist of {expected}") from None


class MaskedObservationReader:
    """Reads an observation together with the mask that came beside it, if the run has one there."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._spec, self._own = spec, ObservationReader(spec.declared().observation)
        self._mask = ObservationReader(spec.observation[MASK], MASK) if spec.adds_mask else None
        self._expects_none = spec.may_add_mask

    def read(self, raw: Any, mask: Any, may_lack_mask: bool = False) -> Nest:
        """After a termination nothing is bootstrapped from, so the mask may be lacking, and all is allowed."""
        observation = self._own.read(raw)
        if self._mask is None:
            if mask is not None and self._expects_none:
                raise BadObservationError(
                    "it gives an action mask, but the run's first reset gave none. Give a mask at every reset "
                    "too, or train with --action-masks ignore"
                )
            return observation
        if mask is not None:
            return self._spec.with_mask(observation, self._mask.read(plain_mask(mask)))
        if not may_lack_mask:
            raise BadObservationError(f"the run masks its actions, but info has no '{MASK}' here")
        return self._spec.with_mask(observation, allow_all(self._spec))


def allow_all(spec: EnvironmentSpec, *batch: int) -> Nest:
    return map_spaces(lambda space: np.ones((*batch, *space.shape), np.int32), spec.observation[MASK])


def pick_parts(spaces: Nest, raw: Any) -> Nest:
    """The parts of an observation that the spaces keep. What is kept of a tuple is a dict, by place."""
    if isinstance(spaces, dict):
        is_sequence = isinstance(raw, tuple | list)
        return {key: pick_parts(part, raw[int(key) if is_sequence else key]) for key, part in spaces.items()}
    if isinstance(spaces, tuple):
        return tuple(pick_parts(*pair) for pair in zip(spaces, raw, strict=True))
    return raw


def _read_part(space: Space, path: str, raw: Any) -> np.ndarray:
    try:
        value = np.asarray(raw)
    except (TypeError, ValueError):
        raise _refusal(space, path, f"is {raw!r:.60}") from None
    if value.dtype.kind not in "biuf":
        raise _refusal(space, path, f"is {raw!r:.60}")
    if value.shape != space.shape:
        refusal = _refusal(space, path, f"has shape {value.shape}")
        raise ExtraAxisError(*refusal.args) if value.shape[1:] == space.shape else refusal
    if space.kind != "Box":
        if find_problem(value, space):
            raise _refusal(space, path, f"is {raw!r:.60}")
        return space.observe(value)
    if value.dtype != space.dtype and space.whole_range and find_problem(value, space):
        raise _refusal(
            space, path, f"has {value.dtype} values from {value.min():g} to {value.max():g}, which uint8 cannot hold"
        )
    return value.astype(space.observed_dtype)


def _refusal(space: Space, path: str, problem: str) -> BadObservationError:
    return BadObservationError(f"{path} {problem}, but its space is {space}")
