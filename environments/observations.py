"""Check what an environment gave as its observation, and copy it into the agent's form."""

from typing import Any

import numpy as np

from .spaces import Nest, Space, by_path, map_spaces, paths_of


class BadObservationError(Exception):
    """Its message names the part, and what is wrong with it."""


class ObservationReader:
    """It always copies, since an environment may write its next observation into the same array."""

    def __init__(self, spaces: Nest) -> None:
        self._spaces, self._paths = spaces, paths_of(spaces, "observation")

    def read(self, raw: Any) -> Nest:
        if isinstance(self._spaces, Space):
            return _read_part(self._spaces, self._paths, raw)
        try:
            return map_spaces(_read_part, self._spaces, self._paths, raw)
        except (KeyError, IndexError, TypeError, ValueError):
            expected = ", ".join(by_path(self._spaces, "observation"))
            raise BadObservationError(f"the observation {raw!r:.60} does not consist of {expected}") from None


def _read_part(space: Space, path: str, raw: Any) -> np.ndarray:
    try:
        value = np.asarray(raw)
    except (TypeError, ValueError):
        raise _refusal(space, path, f"is {raw!r:.60}") from None
    if value.dtype.kind not in "biuf":
        raise _refusal(space, path, f"is {raw!r:.60}")
    if value.shape != space.shape:
        raise _refusal(space, path, f"has shape {value.shape}")
    if space.kind != "Box":
        if not _is_whole(value, space.low, space.high):
            raise _refusal(space, path, f"is {raw!r:.60}")
        return space.observe(value)
    if space.observed_dtype.kind == "u" and value.dtype != np.uint8 and not _is_whole(value, 0, 255):
        raise _refusal(
            space, path, f"has {value.dtype} values from {value.min():g} to {value.max():g}, which uint8 cannot hold"
        )
    return value.astype(space.observed_dtype)


def _is_whole(value: np.ndarray, low: Any, high: Any) -> bool:
    return bool(((value >= low) & (value <= high) & (value % 1 == 0)).all())


def _refusal(space: Space, path: str, problem: str) -> BadObservationError:
    return BadObservationError(f"{path} {problem}, but its space is {space}")
