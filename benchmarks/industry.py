"""Three tasks from industry, in the units of their trades. Each has a `rule`, the controller that is to be matched."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Inventory(gymnasium.Env):
    """A shop orders crates of ten, which arrive after two days. Demand is random, and peaks at the weekend."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, 200, (1,), np.int64), on_order=spaces.Box(0, 50, (2,), np.int64), weekday=spaces.Discrete(7)
    )
    action_space = spaces.Discrete(6)
    demand = (12, 12, 14, 16, 24, 36, 20)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock, self.on_order = 0, int(self.np_random.integers(60)), [0, 0]
        return self._observe(), {}

    def step(self, action: int) -> Step:
        self.stock = min(self.stock + self.on_order.pop(0), 200)
        self.on_order.append(10 * int(action))
        wanted = int(self.np_random.poisson(self.demand[self.day % 7]))
        sold = min(wanted, self.stock)
        self.stock, self.day = self.stock - sold, self.day + 1
        euros = 30.0 * sold - 180 * action - 40 * (action > 0) - 1.5 * self.stock - 5 * (wanted - sold)
        return self._observe(), float(euros), False, self.day == 91, {}

    def rule(self, seen: Any) -> int:
        """Orders up to the demand of the next three days, plus a margin."""
        needed = sum(self.demand[(seen["weekday"] + ahead) % 7] for ahead in range(3)) + 10
        return int(np.clip(round((needed - seen["stock"][0] - seen["on_order"].sum()) / 10), 0, 5))

    def _observe(self) -> dict[str, Any]:
        return {"stock": np.array([self.stock]), "on_order": np.array(self.on_order), "weekday": self.day % 7}


class Thermostat(gymnasium.Env):
    """Heats a room for two days, in quarters of an hour. Temperatures are in kelvin, and power is in watts."""

    observation_space = spaces.Box(np.float32([230, 230, 0]), np.float32([350, 350, 24]))
    action_space = spaces.Box(0, 6000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.quarter, self.room, self.season = 0, self.np_random.uniform(288, 296), self.np_random.uniform(268, 286)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        watts = float(action[0])
        self.room += (watts - 150 * (self.room - self._outside())) * 900 / 3e6 + self.np_random.normal(0, 0.05)
        self.quarter += 1
        euros = 0.3 * watts / 4000 + 0.25 * max(abs(self.room - 294) - 0.5, 0)  # for energy, and for discomfort
        return self._observe(), -euros, False, self.quarter == 192, {}

    def rule(self, seen: np.ndarray) -> np.ndarray:
        """Makes up for the heat that is lost, and corrects the error in proportion."""
        return np.clip([150 * (seen[0] - seen[1]) + 2500 * (293.6 - seen[0])], 0, 6000)

    def _outside(self) -> float:
        return self.season - 4 * np.cos(2 * np.pi * (self.quarter - 16) / 96)

    def _observe(self) -> np.ndarray:
        return np.float32([self.room, self._outside(), self.quarter / 4 % 24])


class Battery(gymnasium.Env):
    """Trades power for a week, by the hour. It holds 2,000 kWh, and prices are in euros for a megawatt-hour."""

    observation_space = spaces.Box(np.float32([0, -500, 0]), np.float32([2000, 1000, 24]))
    action_space = spaces.Box(-500, 500, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour, self.charge, self.surprise = 0, self.np_random.uniform(0, 2000), 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        stored = float(np.clip(action[0], -self.charge, 2000 - self.charge))
        euros = -self._price() / 1000 * (stored / 0.95 if stored > 0 else stored * 0.95)
        self.charge, self.hour = self.charge + stored, self.hour + 1
        self.surprise = 0.8 * self.surprise + self.np_random.normal(0, 8)
        return self._observe(), euros, False, self.hour == 168, {}

    def rule(self, seen: np.ndarray) -> np.ndarray:
        """Buys when power is cheap, and sells when it is dear."""
        return np.float32([500 * (int(seen[1] < 65) - int(seen[1] > 115))])

    def _price(self) -> float:
        return 90 - 45 * np.cos(2 * np.pi * (self.hour - 4) / 24) + self.surprise

    def _observe(self) -> np.ndarray:
        return np.float32([self.charge, self._price(), self.hour % 24])
