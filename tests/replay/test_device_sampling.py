"""The device's tree of weights and its shuffle."""

import jax
import numpy as np
import pytest

from troupe.learners.shuffle import random_orders
from troupe.replay.device import weights

KEY = jax.random.key(0)


def test_a_tree_of_weights_equals_one_rebuilt_from_its_leaves_and_never_draws_an_empty_slot():
    random, levels, assign = np.random.default_rng(0), weights.build(np.zeros(40_000)), jax.jit(weights.assign)
    for _ in range(5):
        values = 10 ** random.uniform(-6, 3, 64).astype(np.float32)
        levels = assign(levels, random.integers(40_000, size=64), values, random.random(64) < 0.8)
    leaves = np.asarray(levels[0]).ravel()
    jax.tree.map(np.testing.assert_array_equal, levels, weights.build(leaves))
    slots, chances = jax.jit(weights.draw, static_argnums=2)(levels, KEY, 5000)
    assert leaves[slots].min() > 0
    np.testing.assert_allclose(chances, leaves[slots] / leaves.sum(dtype=np.float64), rtol=1e-5)


@pytest.mark.parametrize("size", [1, 7, 12])
def test_a_shuffle_puts_any_two_rows_in_any_two_places_equally_often(size):
    orders = np.asarray(jax.jit(random_orders, static_argnums=(1, 2))(KEY, 20_000, size))
    assert (np.sort(orders) == np.arange(size)).all()
    if size > 1:
        pairs = np.unique(orders[:, 0] * size + orders[:, 1], return_counts=True)[1]
        expected = 20_000 / (size * (size - 1))
        assert len(pairs) == size * (size - 1)
        assert np.abs(pairs - expected).max() < 4.5 * np.sqrt(expected)
