"""Values that a run must not learn from. Compiled code cannot raise, so it gives a code, which the host explains."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..spaces import Nest, Space, by_path, flatten

_PROBLEMS = ("is not whole", "is too small", "is too large", "is infinite", "is NaN")  # the last that holds is named
_NOT_WHOLE, _TOO_SMALL, _TOO_LARGE, _INFINITE, _NAN = range(1, len(_PROBLEMS) + 1)


class _Part(NamedTuple):
    name: str
    space: Space | None = None


class Faults:
    """A code is 0 where all is well. Any other stands for the first part with a problem, and that problem."""

    def __init__(self, observation: Nest, info_keys: Sequence[str]) -> None:
        self._observation = observation
        self._parts = [
            *(_Part(*pair) for pair in by_path(observation, "observation").items()),
            _Part("the reward"),
            *(_Part(f"info['{key}']") for key in info_keys),
        ]

    def find(self, observation: Nest, *numbers: jax.Array) -> jax.Array:
        """In an observation in the environment's own form. After a step, `numbers` are its reward and named info."""
        code, values = jnp.int32(0), [*flatten(self._observation, observation), *numbers]
        for index, (part, value) in enumerate(zip(self._parts, values, strict=False)):
            if (problem := _problem(value, part.space)) is not None:
                code = first_fault(code, jnp.where(problem > 0, index * len(_PROBLEMS) + problem, 0))
        return code

    def explain(self, code: int) -> str:
        index, problem = divmod(int(code) - 1, len(_PROBLEMS))
        name, space = self._parts[index]
        if problem + 1 >= _INFINITE:
            return f"{name} {_PROBLEMS[problem]}"
        return f"{name} has a value that {_PROBLEMS[problem]} for its space, {space}"


def first_fault(earlier: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.where(earlier == 0, later, earlier)


def _problem(value: jax.Array, space: Space | None) -> jax.Array | None:
    """None where the value's type rules out every problem."""
    whole, is_float = space.whole_range if space else None, jnp.issubdtype(value.dtype, jnp.floating)
    found = {}
    if whole and is_float:
        found[_NOT_WHOLE] = value % 1 != 0
    if whole and (is_float or not _always_within(value.dtype, *whole)):
        low, high = (np.clip(bound, -(2**31), 2**31 - 1).astype(np.int32) for bound in whole)
        found |= {_TOO_SMALL: value < low, _TOO_LARGE: value > high}
    if is_float:
        found |= {_INFINITE: jnp.isinf(value.astype(jnp.float32)), _NAN: jnp.isnan(value)}
    if not found:
        return None
    problems = jnp.int32(0)
    for problem, is_there in found.items():
        problems = jnp.where(is_there, problem, problems)
    return problems.max()


def _always_within(dtype: np.dtype, low: np.ndarray, high: np.ndarray) -> bool:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool((low <= least).all() and (high >= most).all())
