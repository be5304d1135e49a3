"""Play whole episodes with the evaluation policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dm_env
import numpy as np

from ..environments.batched import BatchedEnvironment
from .compiled_policy import CompiledPolicy


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def episodes(self) -> int:
        return len(self.returns)


def play_episodes(
    environment: BatchedEnvironment,
    policy: CompiledPolicy,
    episodes: int,
    seed: Sequence[int],
    watch: Callable[[Any, Any, dm_env.TimeStep], None] | None = None,
) -> Evaluation:
    """`watch(observation, action, result)` is called after every step.

    Each environment plays a fixed share of the episodes: taking the first to finish would favour short ones.
    """
    remaining = np.bincount(np.arange(episodes) % environment.count, minlength=environment.count)
    policy.seed(seed)
    policy.state = policy.initial_state
    returns, lengths = [], []
    while remaining.any():
        observation = environment.observation
        action, _ = policy(observation)
        result = environment.step(action)
        policy.start_episodes(result.last())
        if watch:
            watch(observation, action, result)
        for row, episode_return, length in environment.take_finished():
            if remaining[row]:
                remaining[row] -= 1
                returns.append(episode_return)
                lengths.append(length)
    return Evaluation(tuple(returns), tuple(lengths))
