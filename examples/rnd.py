"""The add-on `rnd` pays PPO for reaching states that it has seldom seen.

The task is a lock that opens after the right action in each of its cells. A wrong one ends the episode with a small
prize, so PPO by itself settles for that.
"""

from typing import Any

import gymnasium

from troupe.experiments import Result, train


class Lock(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, cells: int = 14) -> None:
        self.cells, self.observation_space = cells, gymnasium.spaces.Discrete(cells + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        self.cell = 0
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if action != self.cell % 2:
            return 0, 0.01, True, False, {}
        self.cell += 1
        return self.cell, float(self.cell == self.cells), self.cell == self.cells, False, {}


def main(steps: int = 8000, rnd_scale: float = 0.1, seed: int = 0) -> Result:
    settings = {"num_envs": 16, "sequence_length": 16, "epochs": 4, "minibatches": 2, "learning_rate": 3e-3}
    return train("ppo", Lock, add=["rnd"], rnd_scale=rnd_scale, steps=steps, seed=seed, hidden_sizes=(32,), **settings)


if __name__ == "__main__":
    print(main())
