"""gymnasium's batch of CartPoles as a pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.utils.seeding import np_random

from .calls import Call
from .conversion import make_spec
from .pools import Outcome
from .reading import Reading
from .spaces import Nest


class CartPoles:
    """It cannot reset one row, so this pool writes into its state the start that an instance has."""

    steps_rows_alone = True

    def __init__(self, env: CartPoleVectorEnv, name: str, reading: Reading) -> None:
        self._env: Any = env  # its `state` is declared as None
        declared = make_spec(env.single_observation_space, env.single_action_space, name, reading)
        self.spec = reading.spec_for(declared, name, lambda: (env.reset()[0], None))
        self._env.state = np.zeros((4, env.num_envs))  # type: ignore[assignment]

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        env = self._env
        starts = np.array([np_random(seed)[0].uniform(env.low, env.high, 4) for seed in seeds])
        env.state[:, indices], env.steps[indices], env.prev_done[indices] = starts.T, 0, False
        return starts.astype(np.float32)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        if len(indices) < self._env.num_envs:
            return self._step_some(indices, actions)
        observation, reward, terminated, truncated, _ = self._env.step(actions)
        return Outcome(observation, reward, (~terminated).astype(np.float32), terminated | truncated, reward, None)

    def call(self, call: Call) -> None:
        call.make_on(self._env)

    def render(self) -> None:
        return None

    def close(self) -> None:
        """It holds nothing but arrays."""

    def _step_some(self, indices: Sequence[int], actions: np.ndarray) -> Outcome:
        env, everyone = self._env, range(self._env.num_envs)
        others, padded = np.setdiff1d(everyone, indices), np.zeros(env.num_envs, actions.dtype)
        padded[indices], kept = actions, (env.state[:, others], env.steps[others], env.prev_done[others])
        outcome = self.step(everyone, padded)
        env.state[:, others], env.steps[others], env.prev_done[others] = kept
        return Outcome(*(column[indices] for column in outcome[:-1]), None)  # type: ignore[call-arg]
