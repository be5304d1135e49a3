"""A simulator that owns the loop, and calls its controller at every tick. There is no environment to hand over.

The controller learns to hold a tank's level at a set point, with TD3.
"""

from collections.abc import Callable

import numpy as np

from troupe.agents import build
from troupe.environments import EnvironmentSpec, Space

TICKS = 25
SPEC = EnvironmentSpec(
    observation=Space.of("Box", (2,), np.float32),  # the level and the set point
    action=Space.of("Box", (1,), np.float32, 0.0, 1.0),  # how far the inlet is open
)


def simulate(controller: Callable[[np.ndarray, int], np.ndarray | None], shifts: int, seed: int) -> float:
    """Stands for a program that is not yours to change. It returns the mean error over the last half of each shift."""
    random, errors = np.random.default_rng(seed), []
    for _ in range(shifts):
        level, set_point = random.uniform(0.2, 0.8, 2)
        for tick in range(TICKS + 1):
            valve = controller(np.array([level, set_point]), tick)
            if tick < TICKS:
                level += 0.3 * (valve[0] - level)
                errors += [abs(level - set_point)] * (tick >= TICKS // 2)
    return float(np.mean(errors))


def main(shifts: int = 120) -> tuple[float, float]:
    """The error before and after learning."""
    settings = {"hidden_sizes": (32, 32), "batch_size": 64, "samples_per_insert": 64, "discount": 0.7}
    parts = build("td3", SPEC, steps=shifts * TICKS, min_replay_size=300, random_steps=300, **settings)
    table = parts.table()
    learner = parts.learner(table)
    actor = parts.actor(variables=learner, table=table)

    def learn(reading: np.ndarray, tick: int) -> np.ndarray | None:
        if tick > 0:
            # The end of a shift is a time limit: the tank would have gone on.
            actor.observe(reading, -abs(reading[0] - reading[1]), terminated=False, truncated=tick == TICKS)
        while learner.can_step():
            learner.step()
        return actor.select_action(reading) if tick < TICKS else None

    def error() -> float:
        policy = parts.policy(learner)
        return simulate(lambda reading, _: policy(reading), shifts=20, seed=1)

    before = error()
    simulate(learn, shifts, seed=0)
    return before, error()


if __name__ == "__main__":
    print("mean error: {:.3f} before, {:.3f} after".format(*main()))
