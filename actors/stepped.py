"""Acting from the host, one step at a time. Training, evaluation and recording all use this."""

from collections.abc import Callable, Iterator

import dm_env

from ..environments.host.batched import BatchedEnvironment
from ..environments.specs.spaces import Nest
from ..runtime.stopwatch import Stopwatch


def play_steps(
    environment: BatchedEnvironment, act: Callable[[Nest], Nest], stopwatch: Stopwatch | None = None
) -> Iterator[tuple[Nest, Nest, dm_env.TimeStep]]:
    """Each step's observation, action and result, for as long as they are asked for."""
    stopwatch = stopwatch or Stopwatch()
    while True:
        observation = environment.observation
        action = act(observation)
        work = stopwatch.switch("environment")
        result = environment.step(action)
        stopwatch.switch(work)
        yield observation, action, result
