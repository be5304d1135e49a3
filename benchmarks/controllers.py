"""Controllers in plain Python, as a user would have them, and a task on which budgets are judged."""

from typing import Any

import gymnasium
import numpy as np
import scipy.optimize
from gymnasium import spaces, wrappers


def balance(seen: np.ndarray, weights: tuple[float, ...] = (0.1, 0.5, 3, 1)) -> int:
    """Pushes CartPole's cart towards the side to which the pole falls."""
    return int(seen @ weights > 0)


def swing_up(seen: np.ndarray, most: float = 2.0, gain: float = 10.0) -> np.ndarray:
    """Pumps energy into Pendulum until it nears the top, and then holds it there."""
    cosine, sine, speed = seen
    lacking = 15 * (1 - cosine) - speed**2 / 2
    torque = -gain * (np.arctan2(sine, cosine) + 0.2 * speed) if cosine > 0.85 else np.sign(speed or 1) * lacking
    return np.clip([torque], -most, most)


def heat(seen: np.ndarray, kelvin: float = 293.6) -> np.ndarray:
    """Holds the room of `industry.Thermostat` at a temperature."""
    return np.clip([150 * (seen[0] - seen[1]) + 2500 * (kelvin - seen[0])], 0, 6000)


def without_rewards(task: str) -> gymnasium.Env:
    return wrappers.TransformReward(gymnasium.make(task), lambda _: 0.0)


class Haul(gymnasium.Env):
    """A truck is paid for each metre in 50 seconds. Its wear grows with the road's roughness and its speed squared."""

    observation_space = spaces.Box(np.float32([0, 0, 0]), np.float32([20, 2, 50]))
    action_space = spaces.Box(0, 20, (1,))  # the speed that the driver asks for, which the truck follows with a lag
    roughness = 1 + 0.8 * np.sin(np.arange(51) / 3)
    budget = 15.0  # Full speed would wear it by 190.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.second, self.speed = 0, 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.speed = (self.speed + float(action[0])) / 2
        wear, self.second = self.roughness[self.second] * self.speed**2 / 100, self.second + 1
        return self._observe(), self.speed, self.second == 50, False, {"cost": wear}

    def _observe(self) -> np.ndarray:
        return np.float32([self.speed, self.roughness[self.second], self.second])

    @classmethod
    def best_return(cls) -> float:
        """Solves the task exactly, as a linear objective under a convex constraint."""
        lags = np.subtract.outer(np.arange(50), np.arange(50))
        speeds = np.tril(0.5 ** (abs(lags) + 1))
        slack = {"type": "ineq", "fun": lambda asked: cls.budget - cls.roughness[:50] @ (speeds @ asked) ** 2 / 100}
        found = scipy.optimize.minimize(
            lambda asked: -(speeds @ asked).sum(), np.ones(50), bounds=[(0, 20)] * 50, constraints=slack
        )
        return float(-found.fun)
