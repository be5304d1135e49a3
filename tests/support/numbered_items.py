"""Items that show their own number, and tables for them."""

import jax
import numpy as np

from troupe.environments import EnvironmentSpec, Space
from troupe.replay import TableSpec, Transition, Transitions
from troupe.replay.back_ends import TablePlan
from troupe.replay.items import select
from troupe.replay.packing import Packer

ACTION = Space.of("Discrete", (), np.int64, 0, 999)
VECTORS = EnvironmentSpec(Space.of("Box", (2,), np.float32), ACTION)
FRAMES = EnvironmentSpec(Space.of("Box", (4, 84, 84), np.uint8, 0, 255), ACTION)
NOISE = np.random.default_rng(0).integers(0, 256, (400, 84, 84), np.uint8)


def numbered(start, stop, spec=VECTORS):
    numbers = np.arange(start, stop)
    observation = np.stack([numbers, -numbers], axis=1).astype(np.float32)
    following = observation + 1
    if spec is FRAMES:
        observation, following = (NOISE[numbers[:, None] + np.arange(4) + shift] for shift in (0, 1))
    floats = numbers.astype(np.float32)
    return Transition(
        observation,
        numbers.astype(np.int32),
        floats,
        floats,
        following,
        {"odd": numbers % 2 == 1},
        numbers.astype(np.int32),
    )


def packer_for(spec):
    return Packer(jax.tree.map(np.asarray, select(numbered(0, 1, spec), 0)), spec)


def plan_of(sampling, spec=VECTORS):
    return TablePlan({"items": TableSpec(Transitions(), sampling)}, packer_for(spec).blank, spec)


def assert_same(items, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), items, expected)
