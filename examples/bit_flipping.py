"""Hindsight on an environment of your own: flip bits, one at a time, until they match a goal.

With 20 bits, random play all but never gets there, so DQN alone sees no reward to learn from.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from troupe.experiments import Result, train

SETTINGS = {
    "steps": 60_000,
    "num_envs": 16,
    "hidden_sizes": [256],
    "discount": 0.9,
    "n_step": 1,
    "dueling": True,
    "batch_size": 128,
    "samples_per_insert": 16,
    "learning_rate": 3e-3,
    "learning_rate_schedule": "linear",
    "target_period": 64,
}


class BitFlipping(gymnasium.Env):
    def __init__(self, bits: int = 20) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-1, 1, (bits,)))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.choice(np.array([-1, 1], np.float32), (2, self.bits))
        self.time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self.state[action] *= -1
        self.time += 1
        reward = self.compute_reward(self.state, self.goal, {})
        is_success = self.compute_terminated(self.state, self.goal, {})
        return self._observe(), reward, is_success, self.time == self.bits, {"is_success": is_success}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> float:
        return 0.0 if self.compute_terminated(achieved_goal, desired_goal, info) else -1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> bool:
        return bool((achieved_goal == desired_goal).all())

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def main(bits: int = 20, **changes: Any) -> Result:
    return train("dqn", BitFlipping, env_args={"bits": bits}, **{"hindsight": 4} | SETTINGS | changes)


if __name__ == "__main__":
    main()
