"""The benchmarks' datasets that no trained agent records."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
_LONGEST_ERRAND = 6  # the shortest way from start to goal has 14 steps

Step = tuple[Any, Any, float, Any, bool, bool]


def mountain_car_demonstrations(path: Path) -> None:
    """20 episodes of a driver who pushes the way that the car is rolling."""
    env, steps = gymnasium.make("MountainCarContinuous-v0"), []
    for seed in range(20):
        steps += _episode(env, env.reset(seed=seed)[0], lambda state: np.array([np.sign(state[1]) or 1], np.float32))
    _save(path, steps)


def lake_errands(path: Path) -> None:
    """2,000 short walks on the 8 × 8 frozen lake, each from a random cell towards another by a shortest way."""
    env = gymnasium.make("FrozenLake8x8-v1", is_slippery=False, max_episode_steps=_LONGEST_ERRAND)
    lake: Any = env.unwrapped
    following = np.array([[outcomes[0][1] for outcomes in actions.values()] for actions in lake.P.values()])
    distance = np.where(np.eye(len(following)), 0, np.inf)  # [from, to]
    for _ in following:
        distance = np.minimum(distance, 1 + distance[following].min(axis=1))
    random, steps, cells = np.random.default_rng(0), [], lake.desc.ravel()
    for _ in range(2000):
        env.reset(seed=0)
        lake.s = random.choice(np.flatnonzero((cells != b"H") & (cells != b"G")))
        left = distance[following, random.choice(np.flatnonzero(cells != b"H"))]  # [cell, action]
        steps += _episode(env, lake.s, lambda cell, left=left: (left[cell] + random.random(4)).argmin())
    _save(path, steps)


def _episode(env: gymnasium.Env, observation: Any, choose: Callable[[Any], Any]) -> Iterable[Step]:
    terminated = truncated = False
    while not (terminated or truncated):
        following, reward, terminated, truncated, _ = env.step(action := choose(observation))
        yield observation, action, float(reward), following, terminated, truncated
        observation = following


def _save(path: Path, steps: list[Step]) -> None:
    np.savez(path, **dict(zip(_FIELDS, map(np.array, zip(*steps, strict=True)), strict=True)))


def random_steps(path: Path | str, steps: int) -> None:
    """Writes noise in the shapes of HalfCheetah, for timings."""
    random = np.random.default_rng(0)
    observations = random.normal(size=(steps + 1, 17)).astype(np.float32)
    np.savez(
        path,
        observations=observations[:-1],
        actions=random.uniform(-1, 1, (steps, 6)).astype(np.float32),
        rewards=random.normal(size=steps).astype(np.float32),
        next_observations=observations[1:],
        terminals=np.zeros(steps, bool),
        timeouts=np.arange(steps) % 1000 == 999,
    )
