"""Both adders against plain loops, over random episodes that arrive in random pieces."""

import itertools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from troupe.replay import Sequences, Trajectory, Transitions
from troupe.replay.adders import WindowAdder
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
