"""What a device's store cuts from its steps, against what the host's adders make of the same ones."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from troupe.environments.goals.judge import Goals
from troupe.environments.specs.conversion import make_spec
from troupe.environments.specs.reading import Reading
from troupe.replay import Prioritized, Queue, Sequences, TableSpec, Trajectory, Transitions, Uniform
from troupe.replay.adders import WindowAdder, blank_item
from troupe.replay.device import sizing
from troupe.replay.device.hindsight import note_step, relabelled
from troupe.replay.device.store import Store
from troupe.replay.hindsight import audit
from troupe.replay.items import concatenate, select, with_info

WIDTH, ROUND, DEPTH = 2, 3, 3
KEY = jax.random.key(0)
GOES_ON, TERMINATES, TIME_LIMIT, STACK_IS_WIPED = range(4)
EVENTS = st.lists(
    st.lists(st.sampled_from([0, 0, 0, 1, 2, 3]), min_size=WIDTH, max_size=WIDTH), min_size=1, max_size=70
)
ROUNDS = st.lists(st.integers(1, ROUND), min_size=70, max_size=70)


def steps_with(events, stack_axis=0):
    """[T, WIDTH]. No two frames are alike, and a stack is shifted by one unless it starts anew."""
    numbers, columns = iter(range(1, 10**6)), []

    def frames(count):
        return np.array([divmod(next(numbers), 256) for _ in range(count)], np.uint8)[..., None]

    def shown(stack):
        return {"stack": np.moveaxis(stack, 0, stack_axis), "vector": stack[-1, :, 0].astype(np.float32)}

    for column in zip(*events, strict=True):
        stack, first, own = frames(DEPTH), True, []
        for event in column:
            after = frames(DEPTH) if event == STACK_IS_WIPED else np.concatenate([stack[1:], frames(1)])
            number, last = np.float32(next(numbers) % 7 - 3), np.bool_(event in (TERMINATES, TIME_LIMIT))
            discount, extras = np.float32(event != TERMINATES), with_info({"x": number}, {"cost": number / 2})
            state, version = np.full(2, next(numbers), np.float32), np.int32(len(own))
            own.append(
                Trajectory(
                    shown(stack), version, number, discount, np.bool_(first), last, shown(after), extras, state, version
                )
            )
            stack, first = frames(DEPTH) if last else after, last
        columns.append(jax.tree.map(lambda *rows: np.stack(rows), *own))
    return jax.tree.map(lambda *each: np.stack(each, axis=1), *columns)


def store_for(spec, blank_step, stack_axes, per_draw=WIDTH, has_goals=False):
    blank, sizes = blank_item(spec.items, blank_step), {"devices": 1, "width": WIDTH, "most_steps": ROUND}
    return Store(
        sizing.shape_for_steps(spec, blank, stack_axes, **sizes, per_draw=per_draw, has_goals=has_goals), spec, blank
    )


@functools.cache
def compiled(spec, stack_axis=0, per_draw=WIDTH, is_tight=False):
    """A store, and a function that adds a round's steps to it as an accelerator does: those not due too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "_SPARE_BYTES", 0 if is_tight else 10**6)
        store = store_for(spec, select(steps_with([[0, 0]], stack_axis), np.s_[0, :1]), [stack_axis, None], per_draw)

    @jax.jit
    def add(contents, steps, count):
        def write(index, held):
            return store.ring.write(held, index, select(steps, index), index < count)

        return store.commit(contents._replace(steps=jax.lax.fori_loop(0, ROUND, write, contents.steps)), count, ROUND)

    return store, add


def rounds_of(steps, counts):
    """Each is filled up with steps that must leave no trace."""
    start = 0
    for count in counts:
        if count := min(count, len(steps.reward) - start):
            yield select(steps, np.r_[start : start + count, [0] * (ROUND - count)].astype(int)), count
        start += count


def assert_items_equal(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, strict=True), jax.device_get(found), expected)


@pytest.mark.parametrize(
    ("items", "capacity", "stack_axis", "is_tight"),
    [
        (Transitions(1, 0.9), 7, 0, False),
        (Transitions(3, 0.9, reward_clip=2), 11, 2, False),
        (Sequences(5, 2), 5, 0, False),
        (Sequences(3, 3, reward_clip=2), 1, 0, False),
        (Transitions(2, 0.9), 70, 0, True),
        (Sequences(3, 2), 40, 2, True),
    ],
)
@settings(max_examples=30)
@given(events=EVENTS, counts=ROUNDS, repeats=st.sampled_from([1, 3]))
def test_a_store_holds_the_adders_newest_items_across_endings_and_its_seam(
    items, capacity, stack_axis, is_tight, events, counts, repeats
):
    """A tight one has few spare frames, so short episodes cost it its oldest items, but it never gives a wrong one."""
    store, add = compiled(TableSpec(items, Prioritized(capacity, 1, 1)), stack_axis, is_tight=is_tight)
    contents, adder, made = store.empty(), WindowAdder(items), []
    for steps, count in rounds_of(steps_with(events * repeats, stack_axis), counts * repeats):
        contents = jax.device_get(add(contents, steps, count))
        made += filter(None, [adder.add(select(steps, slice(count)))])
        most, ages = min(sum(each.size for each in made), capacity), np.arange(contents.size)[::-1]
        assert min(most, 1) <= contents.size <= most if is_tight else contents.size == most
        assert sorted(np.flatnonzero(contents.weights[0])) == sorted(store.slots_of(contents, ages))
        if most:
            assert_items_equal(store.items_at(contents, ages), select(concatenate(made[-capacity:]), -1 - ages))
    if made:
        drawn, _ = draw_from(store)(contents)
        ages = store.slots_of(contents, np.asarray(drawn.slots[0]))
        assert ages.max() < contents.size
        assert_items_equal(select(drawn.items, 0), select(concatenate(made), -1 - ages))


@functools.cache
def draw_from(store, count=40):
    return jax.jit(lambda contents: store.draw(contents, KEY, (1, count), 0.5, True))


def test_a_tight_store_is_full_with_long_episodes_and_not_with_short_ones():
    store, add = compiled(TableSpec(Transitions(2, 0.9), Prioritized(70, 1, 1)), is_tight=True)
    sizes = []
    for event in (GOES_ON, TERMINATES):
        contents = store.empty()
        for steps, count in rounds_of(steps_with([[event] * WIDTH] * 99), [ROUND] * 33):
            contents = add(contents, steps, count)
        sizes.append(int(contents.size))
    assert sizes[0] == 70 > 2 * sizes[1]


@pytest.mark.parametrize(
    ("items", "per_draw"), [(Sequences(3, 3), 2), (Sequences(4, 2), 3), (Transitions(2), 5), (Sequences(2, 1), 1)]
)
@settings(max_examples=10)
@given(events=EVENTS)
def test_a_queue_gives_every_item_once_and_in_order(items, per_draw, events):
    store, add = compiled(TableSpec(items, Queue()), per_draw=per_draw)
    contents, steps, given = store.empty(), steps_with(events), []
    for padded, count in rounds_of(steps, [1] * len(events)):
        contents = add(contents, padded, count)
        while contents.size >= per_draw:
            drawn, contents = draw_from(store, per_draw)(contents)
            given.append(select(jax.device_get(drawn.items), 0))
    made = WindowAdder(items).add(steps)
    assert len(given) == (made.size if made else 0) // per_draw
    if given:
        assert_items_equal(concatenate(given), select(made, slice(len(given) * per_draw)))


def filled(sampling, steps):
    """Its items' actions count the steps."""
    store, add = compiled(TableSpec(Transitions(1), sampling))
    contents = store.empty()
    for padded, count in rounds_of(steps_with([[0, 0]] * steps), [1] * steps):
        contents = add(contents, padded, count)
    return store, contents, lambda held: add(held, select(steps_with([[0, 0]] * (steps + ROUND)), np.s_[steps:]), 1)


@pytest.mark.parametrize(
    ("capacity", "steps", "counts"), [(7, 2, {0: 2, 1: 2}), (5, 6, {3: 1, 4: 2, 5: 2}), (1, 2, {1: 1})]
)
def test_a_store_draws_evenly_from_its_newest_items(capacity, steps, counts):
    store, contents, _ = filled(Uniform(capacity, 1, 1), steps)
    actions, found = np.unique(draw_from(store, 10_000)(contents)[0].items.action, return_counts=True)
    assert actions.tolist() == list(counts)
    np.testing.assert_allclose(found / 10_000, np.array(list(counts.values())) / sum(counts.values()), atol=0.02)


def test_priorities_shape_the_draw_and_new_items_get_the_largest():
    store, contents, add_one = filled(Prioritized(50, 1, 1, priority_exponent=0.5, importance_exponent=0.4), 2)
    slots, priorities = np.array([0, 1, 1, 2]), np.array([9.0, 4.0, 0.1, np.nan], np.float32)
    contents = jax.jit(store.update_priorities)(contents, slots, priorities, True)
    contents = jax.jit(store.update_priorities)(contents, slots, 100 * priorities, False)
    drawn, _ = draw_from(store, 20_000)(add_one(contents))
    shares, slots = np.array([3, 2, 1, 1, 3, 3]) / 13, np.asarray(drawn.slots[0])
    assert (drawn.items.action[0] == slots // WIDTH).all()
    np.testing.assert_allclose(np.bincount(slots) / 20_000, shares, atol=0.012)
    np.testing.assert_allclose(drawn.weights[0], (shares.min() / shares[slots]) ** 0.7, rtol=1e-5)


def test_an_atari_step_takes_one_frame_and_a_few_bytes():
    stack, number, flag = np.zeros((1, 4, 84, 84), np.uint8), np.zeros(1, np.float32), np.zeros(1, bool)
    step = Trajectory(stack, np.zeros(1, np.int32), number, number, flag, flag, stack, (), (), np.zeros(1, np.int32))
    store = store_for(TableSpec(Transitions(3), Prioritized(10**6, 1, 1)), step, [0])
    assert 84 * 84 < sum(leaf.nbytes for leaf in jax.tree.leaves(store.empty())) / 10**6 < 7200


class Numbered:
    """A step achieves its own number. It pays minus the distance to the goal, and ends there."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)[0]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal)[0]


def numbered_steps(events):
    """Their goal is 999. One that terminates has crashed, which costs 5."""
    events, goal = np.array(events), np.full((len(events), WIDTH, 1), 999, np.float32)
    after = (np.arange(1, len(events) + 1)[:, None] + 100 * np.arange(WIDTH)).astype(np.float32)
    seen = [{"achieved_goal": each[..., None], "desired_goal": goal} for each in (after - 1, after)]
    crashed, last, zeros = (
        events == TERMINATES,
        np.isin(events, (TERMINATES, TIME_LIMIT)),
        np.zeros(events.shape, np.int32),
    )
    reward = (after - 999 - 5 * crashed).astype(np.float32)
    return Trajectory(seen[0], zeros, reward, np.float32(~crashed), last, last, seen[1], (), (), zeros)


@functools.cache
def with_hindsight():
    space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 999, (1,))))
    goals = Goals(Numbered(), make_spec(space, spaces.Discrete(2), "numbered", Reading()), "numbered")
    spec = TableSpec(Transitions(2, 0.5), Uniform(12, 1, 1))
    store = store_for(spec, select(numbered_steps([[0, 0]]), np.s_[0, :1]), [None, None], has_goals=True)

    @jax.jit
    def add(contents, steps, count):
        for index in range(ROUND):
            step, due = select(steps, index), index < count
            episodes = note_step(store.ring, contents.steps, contents.episodes, index, audit(step, goals), due)
            contents = contents._replace(steps=store.ring.write(contents.steps, index, step, due), episodes=episodes)
        return store.commit(contents, count, ROUND)

    return store, add, jax.jit(lambda held, ages: relabelled(store.ring, held.steps, held.episodes, ages, KEY, goals))


@settings(max_examples=30)
@given(events=EVENTS.filter(lambda events: len(events) > 1), counts=ROUNDS)
def test_a_drawn_transition_gets_any_later_goal_of_its_episode_and_the_return_for_that(events, counts):
    store, add, draw = with_hindsight()
    contents, steps = store.empty(), numbered_steps(events)
    for padded, count in rounds_of(steps, counts):
        contents = add(contents, padded, count)
    items = jax.device_get(draw(contents, np.arange(3000) % int(contents.size)))
    columns = (items.observation["achieved_goal"], items.observation["desired_goal"], items.reward, items.discount)
    found = set(map(tuple, np.column_stack([*columns, *items.next_observation.values()]).tolist()))

    expected = set()
    for age in range(int(contents.size)):
        start, column = len(events) - 2 - age // WIDTH, WIDTH - 1 - age % WIDTH
        end = next((time for time in range(start, len(events)) if steps.last[time, column]), len(events) - 1)
        for later in range(start, end + 1):
            reward, discount, base = 0.0, 1.0, 100 * column
            for time in range(start, min(start + 1, later) + 1):
                crashed = events[time][column] == TERMINATES
                reward += discount * (time - later - 5 * crashed)
                discount *= 0.5 * (time < later and not crashed)
            expected.add((base + start, base + later + 1, reward, discount, base + time + 1, base + later + 1))
    assert found == expected
