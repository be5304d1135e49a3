import re
from pathlib import Path

import numpy as np
import pytest
import toys
from batches import batch_of, play

from troupe.environments import EnvironmentSpec, Space
from troupe.environments.specs.checks import BadValueError
from troupe.environments.specs.conversion import to_gymnasium
from troupe.environments.specs.observations import ObservationReader
from troupe.environments.suites.sources import EnvironmentSource


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("name", ["toys:Counter", "toys:DmCounter"])
def test_an_episodes_end_shows_the_true_last_observation_and_costs_no_step(name, terminates):
    with batch_of(name, terminates=terminates) as environment:
        results = play(environment, 4)
    times = [result.observation["time"][0] if "Dm" in name else result.observation[0, 0] for result in results]
    assert times == [1, 2, 3, 1]
    assert times[0].dtype == np.float32
    assert [result.last()[0] for result in results] == [False, False, True, False]
    assert [result.discount[0] for result in results] == [1, 1, 0 if terminates else 1, 1]


def test_adjacent_seeds_share_no_episodes():
    starts = []
    for seed in (0, 1, 0):
        with batch_of("CartPole-v1", 8, seed) as environment:
            starts.append({row.tobytes() for row in environment.observation})
    assert len(starts[0] | starts[1]) == 16
    assert starts[0] == starts[2]


def test_actions_span_the_whole_of_uneven_bounds_and_never_leave_them():
    space, theirs = (EnvironmentSource("toys:Spaces", {"action": "box"}).make(0).spec.action, toys.ACTIONS["box"])
    raw = space.to_raw_action(np.array([[-1] * 4, [1] * 4, [9] * 4, [0] * 4], np.float32))
    np.testing.assert_allclose(raw, [theirs.low, theirs.high, theirs.high, (theirs.low + theirs.high) / 2])
    assert raw.dtype == np.float64
    np.testing.assert_allclose(space.from_raw_action(raw)[1], [1, 1, 0, 1])


def test_specs_survive_json_and_gymnasium():
    spec = EnvironmentSource("toys:Spaces", {"action": "all"}).make(0).spec
    copy = EnvironmentSpec.from_json(spec.to_json())
    assert spec.difference(copy, "one", "two") is None
    assert to_gymnasium(copy.observation) == toys.OBSERVATIONS["all"]
    assert to_gymnasium(copy.action) == toys.ACTIONS["all"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan", "observation is NaN"),
        ("shape", "has shape (3,)"),
        ("reward", "reward is infinite"),
        ("huge reward", "reward is infinite"),
        ("rewards", "not one number"),
    ],
)
def test_bad_output_names_the_environment_and_step(fault, words, refused):
    with batch_of("toys:Faulty", fault=fault) as environment, refused("toys:Faulty (environment 0, step 3)", words):
        play(environment, 5)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("CartPol-v1", {}, ["Did you mean CartPole-v1"]),
        ("CartPole-v1", {"gravity": 1}, ["env_args", "gravity"]),
        ("Pendulum-v1", {"g": "9.8"}, ["g is the text '9.8'", "like 10.0"]),
        ("CartPole-v1", {"max_episode_steps": "200"}, ["max_episode_steps", "unquoted"]),
        ("toys:Cues", {}, ["Did you mean Cue"]),
        ("absent:Env", {}, ["no module 'absent'"]),
        ("toys:box", {}, ["not an environment"]),
        ("toys:Faulty", {"fault": "no return", "at": 1}, ["step() returned None"]),
        ("toys:OldGym", {}, ["old gym interface"]),
        ("toys:OldStep", {}, ["old gym interface", "four values"]),
        ("toys:Spaces", {"observation": "text"}, ["observation/arm/1", "Text"]),
        ("ALE/Pong-v5", {"obs_type": "ram", "screen_size": 64}, ["screen_size is for screens"]),
        ("ALE/Pong-v5", {"frameskip": 4}, ["set frame_skip"]),
        ("ALE/Pong-v5", {"frame_stack": 0}, ["env_args do not fit"]),
        ("envpool/TicTacToe-v1", {}, ["several players"]),
        ("bsuite/cach", {}, ["Did you mean bsuite/catch/0"]),
    ],
)
def test_an_unusable_environment_is_refused(name, arguments, words, refused):
    with refused(*words), batch_of(name, **arguments) as environment:
        play(environment, 1)


@pytest.mark.parametrize(
    ("value", "words"), [(3, "is 3, but its space is"), ([0, 1], "has shape (2,)"), ("a", "is 'a'")]
)
def test_a_bad_part_is_named_with_its_own_environment(value, words, refused):
    with batch_of("toys:Spaces", 3, observation="all") as environment:
        instance = environment.pool.environments[1].instance
        instance.show = lambda show=instance.show: show() | {"discrete": value}
        with refused("(environment 1, step 1): observation/discrete", words):
            play(environment, 1)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
)
def test_unfinished_episodes_are_rebuilt_from_their_seeds(name):
    with batch_of(name) as original, batch_of(name, seed=9) as rebuilt:
        play(original, 300)
        assert rebuilt.restore(original.state())
        np.testing.assert_array_equal(play(original, 220)[-1].observation, play(rebuilt, 220)[-1].observation)


@pytest.mark.parametrize(
    ("name", "observation"),
    [
        ("toys:Cue-v0", (1,)),
        ("troupe/CartPoleNoVelocity-v1", (2,)),
        ("LunarLander-v3", (8,)),
        ("Hopper-v5", (11,)),
        ("ALE/Pong-v5", (4, 84, 84)),
        ("bsuite/catch", (10, 5)),
        ("dm_control/cartpole-balance", {"position": (3,), "velocity": (2,)}),
        ("envpool/CartPole-v1", (4,)),
    ],
)
def test_suites_are_found_by_id(name, observation):
    if name.startswith("dm_control"):
        pytest.importorskip("labmaze", reason="dm_control has no wheels for this Python")
    with batch_of(name) as environment:
        seen = play(environment, 3)[-1].observation
    assert (
        {key: each.shape[1:] for key, each in seen.items()} if isinstance(seen, dict) else seen.shape[1:]
    ) == observation


def test_envpool_ends_episodes_as_gymnasium_does():
    with batch_of("envpool/CartPole-v1", 3) as environment:
        for _ in range(60):
            (result,) = play(environment, 1)
            assert result.reward.tolist() == [1, 1, 1]
            np.testing.assert_array_equal(result.last(), np.abs(result.observation[:, 2]) > 0.20944)
            assert (np.abs(environment.observation[result.last()]) <= 0.05).all()
        assert len(environment.take_finished()) > 10


BYTES, FLOATS, CHOICE = (
    Space.of("Box", [2], np.uint8, 0, 255),
    Space.of("Box", [2], "f4"),
    Space.of("Discrete", (), int, 1, 3),
)


@pytest.mark.parametrize(
    ("space", "raw", "words"),
    [
        (BYTES, np.array([0.7, 1.0]), "float64 values from 0.7 to 1"),
        (BYTES, [300, 2], "uint8 cannot hold"),
        (CHOICE, 1.7, "is 1.7"),
        (CHOICE, 4, "is 4"),
        (FLOATS, None, "is None"),
        (FLOATS, [1j, 0], "1j"),
        (FLOATS, ([0.0, 0.0], {}), "{}"),
    ],
)
def test_an_observation_that_would_be_changed_by_conversion_is_refused(space, raw, words):
    with pytest.raises(BadValueError, match=f"observation/part .*{re.escape(words)}"):
        ObservationReader(EnvironmentSpec({"part": space}, FLOATS)).read({"part": raw})


def test_whole_numbers_of_another_type_are_read_exactly():
    np.testing.assert_equal(
        ObservationReader(EnvironmentSpec((BYTES, CHOICE), FLOATS)).read(([255.0, 0], 3.0)), ([255, 0], 2)
    )


def test_mujoco_leaves_no_log_and_prints_nothing(capfd):
    with batch_of("HalfCheetah-v5") as environment:
        play(environment, 1)
    assert not list(Path().iterdir())
    assert "deprecated" not in "".join(capfd.readouterr())
