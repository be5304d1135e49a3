"""The compiled loop's tables and shuffle, against values worked out by hand."""

import jax
import numpy as np
import pytest

from troupe.learners.shuffle import random_orders
from troupe.replay import Prioritized, Queue, Uniform
from troupe.replay.device import weights
from troupe.replay.device.ring import Cursor, Ring
from troupe.replay.items import Transition, select

KEY = jax.random.key(0)
START = Cursor(np.int32(0), np.int32(0))


def numbered(start, count):
    numbers = np.arange(start, start + count, dtype=np.float32)
    return Transition((), (), numbers, (), (), (), ())


def filled(ring, inserts, per_insert):
    held, insert = (ring.empty(select(numbered(0, 1), 0)), START), jax.jit(ring.insert)
    for index in range(inserts):
        held = insert(held, numbered(index * per_insert, per_insert), True)
        held = insert(held, numbered(-99, per_insert), False)
    return held


@pytest.mark.parametrize(
    ("capacity", "inserts", "per_insert", "held"), [(7, 1, 3, range(3)), (7, 4, 3, range(5, 12)), (2, 2, 3, (4, 5))]
)
def test_a_ring_draws_evenly_from_its_newest_items(capacity, inserts, per_insert, held):
    ring = Ring(Uniform(capacity, 1, 1), per_insert, 2, 5000)
    drawn, _ = jax.jit(ring.draw)(*filled(ring, inserts, per_insert), KEY, 0.0)
    values, counts = np.unique(drawn.items.reward, return_counts=True)
    assert values.tolist() == list(held)
    np.testing.assert_allclose(counts / 10_000, 1 / len(held), atol=0.02)


@pytest.mark.parametrize(("per_insert", "per_draw"), [(4, 4), (4, 6), (6, 4), (1, 3), (6, 2)])
def test_a_queue_gives_every_item_once_and_in_order(per_insert, per_draw):
    ring, seen = Ring(Queue(), per_insert, 1, per_draw), []
    (contents, cursor), insert, draw = filled(ring, 0, per_insert), jax.jit(ring.insert), jax.jit(ring.draw)
    for start in range(0, 24, per_insert):
        contents, cursor = insert((contents, cursor), numbered(start, per_insert), True)
        while int(cursor.size) >= per_draw:
            drawn, cursor = draw(contents, cursor, KEY, 0.0)
            seen += drawn.items.reward[0].tolist()
    assert seen == list(range(24))


def test_priorities_shape_the_draw_and_new_items_get_the_largest():
    ring = Ring(Prioritized(50, 1, 1, priority_exponent=0.5, importance_exponent=0.4), 2, 1, 20_000)
    contents, cursor = filled(ring, 2, 2)
    slots, priorities = np.array([0, 1, 1, 2]), np.array([9.0, 4.0, 0.1, np.nan], np.float32)
    contents = jax.jit(ring.update_priorities)(contents, slots, priorities)
    drawn, _ = jax.jit(ring.draw)(*jax.jit(ring.insert)((contents, cursor), numbered(4, 2), True), KEY, 0.5)
    shares, items = np.array([3, 2, 1, 1, 3, 3]) / 13, np.asarray(drawn.items.reward[0], int)
    np.testing.assert_allclose(np.bincount(items) / 20_000, shares, atol=0.012)
    np.testing.assert_allclose(drawn.weights[0], (shares.min() / shares[items]) ** 0.7, rtol=1e-5)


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
