"""A small task for the other examples: steer a point to a goal. Standing still earns about -15."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Point(gymnasium.Env):
    observation_space: gymnasium.Space = Box(-5.0, 5.0, (2,))
    action_space = Box(-1.0, 1.0, (2,))
    goal = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.position, self.time = self.position + 0.2 * action, self.time + 1
        return self.observe(), -float(np.linalg.norm(self.position - self.goal)), False, self.time == 20, {}

    def observe(self) -> Any:
        return self.position.astype(np.float32)

    def expert(self, position: np.ndarray) -> np.ndarray:
        return np.clip(self.goal - position, -1, 1).astype(np.float32)


def write_demonstrations(env: Point, path: str, episodes: int, noise: float) -> str:
    """Play the expert with noise on its actions, and save Troupe's .npz format with NumPy alone."""
    random, rows = np.random.default_rng(0), []
    for seed in range(episodes):
        (observation, _), truncated = env.reset(seed=seed), False
        while not truncated:
            action = np.clip(env.expert(env.position) + random.normal(0, noise, 2), -1, 1)
            following, reward, terminated, truncated, _ = env.step(action)
            row = {"actions": action, "rewards": reward, "terminations": terminated, "truncations": truncated}
            for name, seen in (("observations", observation), ("next_observations", following)):
                row |= {f"{name}/{key}": part for key, part in seen.items()} if isinstance(seen, dict) else {name: seen}
            rows.append(row)
            observation = following
    np.savez(path, **{name: np.array([row[name] for row in rows]) for name in rows[0]})
    return path
