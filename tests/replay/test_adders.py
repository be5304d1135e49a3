"""Both adders against plain loops, over random episodes that arrive in random pieces."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from troupe.replay import Sequences, Trajectory, Transitions, Uniform
from troupe.replay.adders import WindowAdder
from troupe.replay.device.ring import Cursor, Ring
from troupe.replay.device.window import Window
from troupe.replay.items import concatenate, select

LENGTH, WIDTH = 24, 2
episodes = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6)
streams = st.lists(episodes, min_size=1, max_size=3)
cuts = st.sets(st.integers(1, LENGTH - 1))


def play(environment, endings):
    """Steps whose numbers tell where they came from."""
    steps = []
    for length, terminates in itertools.cycle(endings):
        for time in range(length):
            name, last = 100.0 * environment + len(steps), time == length - 1
            reward, discount = np.float32(np.sin(name)), np.float32(not (last and terminates))
            steps.append(
                Trajectory(
                    name, name + 0.1, reward, discount, time == 0, last, name + 0.5, -name, name + 0.2, int(name)
                )
            )
        if len(steps) >= LENGTH:
            return steps[:LENGTH]


def stack(rows):
    return jax.tree.map(lambda *leaves: np.array(leaves), *rows)


def add_in_pieces(spec, played, cuts):
    steps, adder = stack([stack(at_once) for at_once in zip(*played, strict=True)]), WindowAdder(spec)
    pieces = [adder.add(select(steps, slice(*edges))) for edges in itertools.pairwise([0, *sorted(cuts), LENGTH])]
    return concatenate([piece for piece in pieces if piece is not None])


@given(streams, st.integers(1, 12), cuts)
def test_every_step_starts_one_transition_that_ends_with_its_episode(endings, n, cuts):
    played = [play(*each) for each in enumerate(endings)]
    expected = []
    for start in range(LENGTH - n + 1):
        for steps in played:
            reward, discount = 0.0, 1.0
            for step in steps[start : start + n]:
                reward += discount * np.clip(step.reward, -0.8, 0.8)
                discount *= 0.9 * step.discount
                if step.last:
                    break
            first = steps[start]
            expected.append(
                [first.observation, first.action, reward, discount, step.next_observation, first.extras, first.version]
            )
    items = add_in_pieces(Transitions(n, 0.9, reward_clip=0.8), played, cuts)
    np.testing.assert_allclose(np.stack(items, axis=1), expected, atol=1e-5)


@given(streams, st.integers(1, 12), st.integers(1, 12), cuts)
def test_sequences_are_windows_with_the_state_from_before_them(endings, length, period, cuts):
    played, period = [play(*each) for each in enumerate(endings)], min(period, length)
    expected = [
        stack(steps[start : start + length])._replace(state=steps[start].state, version=steps[start].version)
        for start in range(0, LENGTH - length + 1, period)
        for steps in played
    ]
    jax.tree.map(np.testing.assert_array_equal, add_in_pieces(Sequences(length, period), played, cuts), stack(expected))


def test_time_limit_keeps_the_bootstrap_and_termination_does_not():
    items = add_in_pieces(Transitions(3, 0.5), [play(0, [(2, False), (2, True)])], set())
    assert items.discount[:4].tolist() == [0.25, 0.5, 0.0, 0.0]
    assert items.next_observation[:4].tolist() == [1.5, 1.5, 3.5, 3.5]


def test_an_abandoned_episode_is_not_joined_to_the_next():
    steps, adder = stack([stack([step]) for step in play(0, [(LENGTH, True)])]), WindowAdder(Transitions(3, 0.5))
    assert adder.add(select(steps, slice(2))) is None
    adder.end_episodes(np.array([True]))
    assert adder.add(select(steps, slice(10, 12))).next_observation.tolist() == [1.5, 1.5]


@functools.cache
def compiled_adder(spec):
    """Steps [T, B] through the window into a ring with room for all."""
    window, ring = Window(spec), Ring(Uniform(LENGTH * WIDTH, 1, 1), WIDTH, 1, 1)

    def add(carry, step):
        steps, filled, held = carry
        return window.hand_over(window.append(steps, filled, step), filled + 1, ring.insert, held), None

    return (
        jax.jit(lambda steps, empty, blank: jax.lax.scan(add, (empty, 0, (blank, Cursor(0, 0))), steps)[0][1:]),
        window,
        ring,
    )


@pytest.mark.parametrize(
    "spec",
    [Transitions(1), Transitions(4, 0.9, 0.8), Sequences(1, 1), Sequences(5, 5), Sequences(7, 3, 0.8), Sequences(4, 1)],
    ids=repr,
)
@settings(max_examples=25)
@given(endings=st.lists(episodes, min_size=WIDTH, max_size=WIDTH))
def test_the_compiled_adder_gives_the_host_adders_items(spec, endings):
    played = [play(*each) for each in enumerate(endings)]
    expected = jax.tree.map(narrow, add_in_pieces(spec, played, cuts={5, 6}))
    steps = jax.tree.map(narrow, stack([stack(at_once) for at_once in zip(*played, strict=True)]))
    add, window, ring = compiled_adder(spec)
    filled, (contents, cursor) = add(steps, window.empty(select(steps, 0), WIDTH), ring.empty(select(expected, 0)))
    assert (cursor.size, filled) == (expected.size, window.after(LENGTH, 0)[1])
    assert window.after(LENGTH, 0)[0] * WIDTH == expected.size
    found = select(jax.device_get(contents.items), slice(expected.size))
    jax.tree.map(lambda one, two: np.testing.assert_allclose(one, two, atol=1e-6, strict=True), found, expected)


def narrow(leaf):
    return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
