"""A space describes what an environment observes or accepts, and converts it to and from the agent's form.

Agents see float32 or uint8 arrays, categories counted from 0, and continuous actions as flat vectors
whose bounded entries lie in [-1, 1]. The conversions take `xp` so that exported policies can trace them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Nest = Any  # a leaf, or dicts and tuples of nests
MASK = "action_mask"
_SMALLEST_IMAGE = 8
_SMALL_BATCH = 1024  # entries


@dataclass(frozen=True, eq=False)
class Space:
    """One array of an observation or action. For categories, `low` and `high` are the first and last."""

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary"]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    holds_codes: bool = False  # uint8 values that are small whole numbers, not brightness

    @classmethod
    def of(cls, kind: Any, shape: Any, dtype: Any, low: Any = -np.inf, high: Any = np.inf) -> "Space":
        """Makes a space from any forms of shape, type and bounds, as in `Space.of("Box", (3,), "float32", -1, 1)`."""
        shape = tuple(int(length) for length in shape)
        bound_type = np.float64 if kind == "Box" else np.int64
        low, high = (np.broadcast_to(np.asarray(bound, bound_type), shape) for bound in (low, high))
        return cls(kind, shape, np.dtype(dtype), low, high)

    def __str__(self) -> str:
        low, high = _compact(self.low), _compact(self.high)
        if self.kind == "Box":
            return f"Box({low}, {high}, {self.shape}" + (")" if self.dtype == np.float32 else f", {self.dtype})")
        size = self.shape if self.kind == "MultiBinary" else self.categories.tolist()
        return f"{self.kind}({size}" + (f", start={low})" if np.any(self.low) else ")")

    @property
    def size(self) -> int:
        """The number of its entries."""
        return math.prod(self.shape)

    @property
    def is_continuous(self) -> bool:
        """Whether it is a `Box`."""
        return self.kind == "Box"

    @functools.cached_property
    def categories(self) -> np.ndarray:
        """How many values each entry can take."""
        return self.high - self.low + 1

    @functools.cached_property
    def whole_range(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The first and last whole number that an observation may hold; None where any finite number will do."""
        if not self.is_continuous:
            return self.low, self.high
        return (np.array(0), np.array(255)) if self.dtype == np.uint8 else None

    @property
    def is_bounded(self) -> bool:
        """Whether every entry has finite bounds."""
        return bool(self._has_bounds.all())

    @property
    def channels_first(self) -> bool:
        """Whether the first axis counts frames or channels, as in a stack of Atari frames."""
        return len(self.shape) == 4 or (len(self.shape) == 3 and self.shape[0] < self.shape[2] > 4)

    @property
    def is_image(self) -> bool:
        """Whether default networks use convolutions on it."""
        if not self.is_continuous or len(self.shape) not in ((2, 3, 4) if self.dtype == np.uint8 else (3, 4)):
            return False
        return min(self.shape[1:3] if self.channels_first else self.shape[:2]) >= _SMALLEST_IMAGE

    @functools.cached_property
    def observed_dtype(self) -> np.dtype:
        """The type in which agents see it."""
        if not self.is_continuous:
            return np.dtype(np.int32)
        return np.dtype(np.uint8 if self.dtype == np.uint8 else np.float32)

    def observe(self, raw: Any, xp: Any = np) -> Any:
        """Returns a copy of the environment's observation, as agents see it."""
        seen = xp.array(raw, self.observed_dtype)
        return seen if self.is_continuous else seen - self.low.astype(np.int32)

    def to_raw_observation(self, seen: np.ndarray) -> np.ndarray:
        """Undoes `observe`, but for its rounding to 32 bits."""
        return (seen if self.is_continuous else seen + self.low).astype(self.dtype)

    def blank_action(self, *batch: int) -> np.ndarray:
        """Returns an action of zeros in the agent's form, with the given leading axes."""
        shape = batch if self.kind == "Discrete" else (*batch, self.size)
        return np.zeros(shape, np.float32 if self.is_continuous else np.int32)

    def to_raw_action(self, action: Any, xp: Any = np) -> Any:
        """Converts a batch of the agent's actions to the environment's form, always inside the space."""
        action = action.reshape((action.shape[0], *self.shape))
        # JAX has 32 bits in the place of 64, and warns if it is asked for those by name.
        dtype = self.dtype if xp is np else xp.asarray(np.zeros((), self.dtype)).dtype
        if self.is_continuous:
            is_small = xp is np and action.size <= _SMALL_BATCH
            middle, half_range, low, high = _scaling_and_bounds(self, len(action) if is_small else 1)
            return xp.minimum(xp.maximum(middle + half_range * action.astype(float), low), high).astype(dtype)
        return (action + self.low).astype(dtype)

    def from_raw_action(self, raw: Any, xp: Any = np, dtype: Any = np.float32) -> Any:
        """Converts a batch of the environment's actions to the agent's form. A continuous one gets this `dtype`."""
        middle, half_range = self._scaling if self.is_continuous else (self.low, np.ones(()))
        blank = self.blank_action()
        action = (xp.asarray(raw) - middle) / np.where(half_range > 0, half_range, 1)
        return action.reshape((len(raw), *blank.shape)).astype(dtype if self.is_continuous else blank.dtype)

    @functools.cached_property
    def _has_bounds(self) -> np.ndarray:
        # Some environments write "no bound" as the largest float.
        return (np.abs(self.low) < 1e30) & (np.abs(self.high) < 1e30)

    @functools.cached_property
    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.where(self._has_bounds, self.low, -1.0), np.where(self._has_bounds, self.high, 1.0)
        return (high + low) / 2, (high - low) / 2


@functools.lru_cache(maxsize=64)
def _scaling_and_bounds(space: Space, count: int) -> list[np.ndarray]:
    """Returns a `Box`'s middle, half range and bounds for `count` rows, since NumPy broadcasts small arrays slowly."""
    return [np.repeat([each], count, axis=0) for each in (*space._scaling, space.low, space.high)]


def map_spaces(function: Callable[..., Any], spaces: Nest, *nests: Nest) -> Nest:
    """Calls `function(space, *values)` for every space, and returns the results in the structure of `spaces`."""
    if isinstance(spaces, Space):
        return function(spaces, *nests)
    if isinstance(spaces, dict):
        return {key: map_spaces(function, spaces[key], *[nest[key] for nest in nests]) for key in sorted(spaces)}
    return tuple(map_spaces(function, *parts) for parts in zip(spaces, *nests, strict=True))


def flatten(spaces: Nest, nest: Nest) -> list[Any]:
    """Lists the part of `nest` at each space."""
    if isinstance(spaces, Space):
        return [nest]
    if isinstance(spaces, dict):
        return [leaf for key in sorted(spaces) for leaf in flatten(spaces[key], nest[key])]
    return [leaf for pair in zip(spaces, nest, strict=True) for leaf in flatten(*pair)]


def unflatten(spaces: Nest, leaves: Sequence[Any]) -> Nest:
    """Undoes `flatten`. Any further leaves are left over."""
    if isinstance(spaces, Space):
        return leaves[0]
    remaining = iter(leaves)
    return map_spaces(lambda _: next(remaining), spaces)


def stack_rows(spaces: Nest, rows: Sequence[Nest]) -> Nest:
    """Joins several environments' values into a batch."""
    return map_spaces(lambda _, *parts: np.array(parts), spaces, *rows)


def split_rows(spaces: Nest, batch: Nest) -> list[Nest]:
    """Undoes `stack_rows`."""
    if isinstance(spaces, Space):
        return list(batch)
    return [unflatten(spaces, row) for row in zip(*flatten(spaces, batch), strict=True)]


def take_rows(spaces: Nest, batch: Nest, rows: Any) -> Nest:
    """Indexes every part of a batch along its first axis."""
    return map_spaces(lambda _, part: part[rows], spaces, batch)


def paths_of(spaces: Nest, root: str) -> Nest:
    """Returns the name of every space, such as `observation/arm/0`, in the structure of `spaces`.

    If a slash in a key would give two spaces one name, such slashes are written `%2F`.
    """
    paths = _paths(spaces, root, str)
    if len(names := flatten(spaces, paths)) == len(set(names)):
        return paths
    return _paths(spaces, root, lambda key: key.replace("%", "%25").replace("/", "%2F"))


def _paths(spaces: Nest, root: str, written: Callable[[str], str]) -> Nest:
    if isinstance(spaces, dict):
        return {key: _paths(part, f"{root}/{written(key)}", written) for key, part in spaces.items()}
    if isinstance(spaces, tuple):
        return tuple(_paths(part, f"{root}/{index}", written) for index, part in enumerate(spaces))
    return root


def by_path(spaces: Nest, root: str) -> dict[str, Space]:
    return dict(zip(flatten(spaces, paths_of(spaces, root)), flatten(spaces, spaces), strict=True))


def has_choices(actions: Nest) -> bool:
    return not all(space.is_continuous for space in flatten(actions, actions))


def describe(spaces: Nest) -> str:
    if isinstance(spaces, dict):
        return "Dict(" + ", ".join(f"{key}: {describe(part)}" for key, part in spaces.items()) + ")"
    return f"Tuple({', '.join(map(describe, spaces))})" if isinstance(spaces, tuple) else str(spaces)


def without_huge_bounds(space: Space) -> Space:
    """Makes bounds of 1e10 or more infinite, since that is how MuJoCo writes "no bound"."""
    if not space.is_continuous:
        return space
    low, high = (np.where(np.abs(bound) < 1e10, bound, np.copysign(np.inf, bound)) for bound in (space.low, space.high))
    return dataclasses.replace(space, low=low, high=high)


def _compact(bound: np.ndarray) -> str:
    if bound.size and (bound == bound.flat[0]).all():
        return str(np.float32(bound.flat[0]) if bound.dtype.kind == "f" else bound.flat[0])
    return np.array2string(bound.ravel(), precision=4, threshold=8, separator=", ", max_line_width=1000)


def finite_as_float32(values: np.ndarray) -> np.ndarray:
    """Returns which values are finite in the type that agents hold them in. As a float32, 1e39 is not."""
    return np.abs(values) <= np.finfo(np.float32).max
