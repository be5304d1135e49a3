import gymnasium
import h5py
import minari
import numpy as np
import pytest
from kit import cue_dataset, rows_of, train_small

from troupe.environments.suites.sources import EnvironmentSource
from troupe.experiments import evaluate, load_policy, record
from troupe.replay import Transitions
from troupe.replay.datasets.episodes import to_transitions
from troupe.replay.datasets.loading import load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load(name="cue.npz", env="toys:Cue", **arguments):
    return load_dataset(name, EnvironmentSource(env, arguments).make(0).spec, env)


def changed(values, row, value):
    values = values.astype(float)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("field", "damage", "words"),
    [
        ("rewards", lambda values: changed(values, 19, np.nan), ["episode 2", "rewards", "NaN", "step 3"]),
        ("rewards", lambda values: changed(values.astype(float), 19, -1e39), ["rewards", "infinite", "step 3"]),
        ("observations", lambda values: changed(values, 9, np.nan), ["episode 1", "observations", "NaN"]),
        ("next_observations", lambda values: changed(values, 9, 0.5), ["episode 1", "next_observations", "step 1"]),
        ("actions", lambda values: changed(values, 30, 7), ["episode 3", "actions", "outside Discrete(2, start=5)"]),
        ("actions", lambda values: values[:-9], ["episode 38", "actions", "311 rows"]),
        ("actions", lambda values: np.c_[values, values], ["episode 0", "actions", "shape (2,)"]),
        ("actions", lambda values: np.array([[1], [1, 2]], object), ["actions", "ragged"]),
        ("actions", lambda values: values.astype(str), ["actions", "must be numbers"]),
        ("truncations", lambda values: values[:-1], ["terminations has 320", "truncations has 319"]),
        ("rewards", None, ["no array 'rewards'"]),
        ("format_version", lambda _: 2, ["format 2", "Upgrade"]),
    ],
)
def test_a_faulty_array_is_refused_by_field_and_episode(field, damage, words, refused):
    arrays = cue_dataset()
    values = arrays.pop(field, None)
    np.savez("cue.npz", **arrays, **({field: damage(values)} if damage else {}))
    with refused(*words):
        load()


def test_a_missing_empty_or_cut_file_is_refused(tmp_path, refused):
    with refused("does not exist"):
        load()
    with refused("nothing-v0", "does not exist"):
        load("nothing-v0")
    np.savez("cue.npz", **{name: values[:0] for name, values in cue_dataset().items()})
    with refused("is empty"):
        load()
    cue_dataset()
    (tmp_path / "cue.npz").write_bytes((tmp_path / "cue.npz").read_bytes()[:2000])
    with refused("cut short"):
        load()


def test_every_step_becomes_one_transition_and_validation_takes_whole_episodes():
    arrays = cue_dataset(continuous=True)
    dataset = load(continuous=True)
    items = to_transitions(dataset.episodes, dataset.spec, Transitions(n_step=3, discount=0.5))
    np.testing.assert_array_equal(items.action, arrays["observations"] / 2)
    assert items.reward[:9].tolist() == [1.75] * 6 + [1.5, 1, 1.75]
    training, validation = dataset.split(0.25, [0])
    assert (len(training), len(validation)) == (30, 10)
    assert {id(each) for each in training + validation} == {id(each) for each in dataset.episodes}


def test_bc_trains_without_an_environment_and_logs_its_validation_loss():
    cue_dataset(continuous=True)
    result = train_small("bc", env=None, dataset="cue.npz", bc_loss="mse", steps=200)
    losses = [row["validation/loss"] for row in rows_of(result)]
    assert result.eval_return is None
    assert str(load_dataset("cue.npz", None, None).spec.action) == "Box(3.0, 5.0, (1,))"
    assert losses[-1] < losses[0] / 10


def test_bc_learns_from_minaris_collector_and_minari_loads_what_we_record(tmp_path, refused):
    env = minari.DataCollector(gymnasium.make("toys:Cue-v0"))
    for seed in range(10):
        (observation, _), truncated = env.reset(seed=seed), False
        while not truncated:
            observation, _, _, truncated, _ = env.step(5 + int(observation[0] > 0))
    env.create_dataset("toys/expert-v0")
    run = train_small("bc", dataset="toys/expert-v0")
    assert evaluate(run).mean_return == 8

    for name in ("toys/cloned-v0", "folder", "cloned.npz"):
        assert record(run, name, episodes=4, random_fraction=0.5).returns[:2] == (8, 8)
    theirs = minari.load_dataset("toys/cloned-v0")
    assert (theirs.total_episodes, theirs.total_steps, theirs.action_space) == (4, 32, env.action_space)
    assert sum(episode.rewards.sum() for episode in theirs) < 32
    for name in ("folder", "cloned.npz"):
        np.testing.assert_array_equal(load(name).episodes[3].observations, theirs[3].observations)
        np.testing.assert_array_equal(load(name).episodes[3].actions, theirs[3].actions)
    with refused("never overwritten"):
        record(run, "cloned.npz")
    with refused("action is Discrete(2, start=5) in the dataset", "Box(2.0, 6.0"):
        load("folder", continuous=True)
    with h5py.File(tmp_path / "folder/data/main_data.hdf5", "a") as file:
        file["episode_2/rewards"][1] = np.nan
    with refused("episode 2", "rewards", "NaN"):
        load("folder")


def test_a_recording_on_several_environments_holds_whole_episodes_and_the_random_ones_last(trained):
    run = trained("ppo", env="CartPole-v1", steps=64)
    evaluation = record(run.folder, "played.npz", episodes=11, random_fraction=0.3)
    data, env, policy = np.load("played.npz"), gymnasium.make("CartPole-v1").unwrapped, load_policy(run.folder)
    ends = np.flatnonzero(data["terminations"] | data["truncations"]) + 1
    assert np.diff([0, *ends]).tolist() == list(evaluation.lengths) and len(ends) == 11
    assert np.abs(data["observations"][[0, *ends[:-1]]]).max() <= 0.05, "every episode begins at a reset"
    for seen, action, following in zip(data["observations"], data["actions"], data["next_observations"], strict=True):
        env.state, env.steps_beyond_terminated = seen.astype(float), None
        np.testing.assert_allclose(env.step(action)[0], following, atol=1e-5)
    is_the_policys = policy(data["observations"]) == data["actions"]
    assert is_the_policys[: ends[7]].all() and not is_the_policys[ends[7] : ends[8]].all()
