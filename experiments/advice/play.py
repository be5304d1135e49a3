"""Plays an environment on the host, and keeps its steps as plain arrays for `check` and `diagnose` to study."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...environments.episodes.tally import Finished
from ...environments.host.batched import BatchedEnvironment
from ...environments.specs.spaces import Nest, Space, flatten

MOST_ENTRIES = 1000  # of an observation. Of a larger one, such as a picture, so many are kept, evenly spaced.


class Steps(NamedTuple):
    """Holds T steps of B environments. Every array but `seconds` starts with [T, B]."""

    observation: np.ndarray  # all its parts, flattened and joined
    action: np.ndarray  # likewise
    reward: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    seconds: np.ndarray  # [T]: in the environments
    episodes: list[Finished]

    @property
    def age(self) -> np.ndarray:
        """How many steps of its episode came before each step."""
        times = np.arange(len(self.last))[:, None]
        starts = np.where(np.roll(self.last, 1, axis=0) & (times > 0), times, 0)
        return times - np.maximum.accumulate(starts, axis=0)


def play(
    environment: BatchedEnvironment,
    act: Callable[[Nest, np.ndarray], Nest],
    steps: int,
    seconds: float,
    one_hot: bool = False,
) -> Steps:
    """Plays until all environments together have taken `steps`, or for `seconds`. `act` is told where episodes start.

    With `one_hot`, each category is kept as an entry of its own.
    """
    spec, count, rows = environment.spec, environment.count, list[tuple[Any, ...]]()
    first, deadline = np.ones(count, bool), np.inf

    def entries(space: Space, part: np.ndarray) -> np.ndarray:
        is_plain = space.is_continuous or not one_hot
        return np.reshape(part if is_plain else part[..., None] == np.arange(space.categories.max()), (count, -1))

    def joined(spaces: Nest, batch: Nest) -> np.ndarray:
        parts = list(map(entries, flatten(spaces, spaces), flatten(spaces, batch)))
        whole = np.concatenate(parts, axis=1, dtype=np.float32)
        return whole[:, :: -(-whole.shape[1] // MOST_ENTRIES)].copy()

    while len(rows) * count < steps and time.monotonic() < deadline:
        seen = joined(spec.observation, environment.observation)
        action, began = act(environment.observation, first), time.monotonic()
        result = environment.step(action)
        first, took = result.last(), time.monotonic() - began
        rows.append((seen, joined(spec.action, action), result.reward, first & (result.discount == 0), first, took))
        deadline = min(deadline, time.monotonic() + seconds)  # The first step may have had to compile.
    observation, action, reward, terminated, last, took_each = map(np.array, zip(*rows, strict=True))
    return Steps(observation, action, reward, terminated, last, took_each, environment.take_finished())
