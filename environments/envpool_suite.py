"""EnvPool's C++ environments, as a pool."""

from collections.abc import Sequence

import numpy as np

from ..runtime.errors import TroupeError, suggestion
from ..runtime.extras import import_extra
from .conversion import make_spec
from .pools import Outcome
from .spaces import Nest, Space, map_spaces
from .suites import EnvironmentSource


class EnvPool:
    """Seeded once, when made."""

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int]) -> None:
        envpool = import_extra("envpool", "envpool", source.name)
        task = source.name.removeprefix("envpool/").removeprefix("ALE/")
        if task not in envpool.list_all_envs():
            raise TroupeError(f"EnvPool has no environment '{task}'.{suggestion(task, envpool.list_all_envs())}")
        try:
            self._pool = envpool.make_gymnasium(task, num_envs=len(seeds), seed=seeds[0] // 2, **source.arguments)
        except TypeError as error:
            raise TroupeError(f"env_args do not fit {source.name}: {error}.") from None
        self.spec = make_spec(self._pool.observation_space, self._pool.action_space, source.name)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        observation, _ = self._pool.reset(np.array(indices, np.int32))
        return map_spaces(Space.observe, self.spec.observation, observation)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        observation, reward, terminated, truncated, _ = self._pool.step(actions, np.array(indices, np.int32))
        observation = map_spaces(Space.observe, self.spec.observation, observation)
        return Outcome(observation, reward.astype(np.float64), (~terminated).astype(np.float32), terminated | truncated)

    def close(self) -> None:
        self._pool.close()
