"""Datasets as other libraries and people save them."""

import json
import sys
import tomllib
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import recorded_tasks
from kit import ROOT
from packaging.requirements import Requirement

from troupe.environments.specs.conversion import make_spec
from troupe.replay import Transitions
from troupe.replay.datasets.episodes import to_transitions
from troupe.replay.datasets.loading import load_dataset
from troupe.replay.datasets.minari_format import write_minari

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPEC = make_spec(gymnasium.spaces.Box(-99, 99, (1,)), gymnasium.spaces.Discrete(3), "toy")
# Observations, actions, rewards, and whether it terminated.
EPISODES = [
    ([0, 1, 2, 3], [0, 1, 2], [1, 2, 3], True),
    ([10, 11, 12], [2, 1], [4, 5], False),
    ([20, 21], [0], [6], True),
    ([30, 31, 32], [1, 1], [7, 8], False),
]
CLEAN = {
    "observations": np.float32([0, 1, 2, 10, 11, 20, 30, 31])[:, None],
    "next_observations": np.float32([1, 2, 3, 11, 12, 21, 31, 32])[:, None],
    "actions": np.array([0, 1, 2, 2, 1, 0, 1, 1]),
    "rewards": np.arange(1.0, 9),
    "terminations": np.array([0, 0, 1, 0, 0, 1, 0, 0], bool),
    "truncations": np.array([0, 0, 0, 0, 1, 0, 0, 1], bool),
}
DONES = CLEAN["terminations"] | CLEAN["truncations"]
OGBENCH = {name: CLEAN[name] for name in ("observations", "next_observations", "actions", "rewards")}
OGBENCH |= {"terminals": DONES * 1.0, "masks": 1.0 - CLEAN["terminations"]}


def without(*names):
    return {name: values for name, values in CLEAN.items() if name not in names}


def renamed(**names):
    return {names.get(name, name): values for name, values in CLEAN.items()}


def load(arrays, spec=SPEC):
    np.savez("data.npz", **arrays)
    return load_dataset("data.npz", spec, "toy")


def as_lists(dataset):
    return [(seen[:, 0].tolist(), did.tolist(), got.tolist(), end) for seen, did, got, end in dataset.episodes]


@pytest.mark.parametrize("spec", [SPEC, None], ids=["with env", "inferred"])
@pytest.mark.parametrize(
    "arrays",
    [
        CLEAN,
        renamed(terminations="terminals", truncations="timeouts"),
        renamed(observations="obs", next_observations="next_obs", actions="acts", rewards="rews"),
        without("terminations") | {"dones": DONES * 1.0},
        without("truncations") | {"dones": DONES},
        without("truncations"),
        without("next_observations")
        | {"observations": np.float32([x for seen, *_ in EPISODES for x in seen])[:, None]},
        {name: values.reshape(-1, 1) for name, values in CLEAN.items()},
        CLEAN | {"actions": CLEAN["actions"][:, None]},
        CLEAN | {"infos": np.array([{"a": 1}] * 8), "name": "toy", "terminals": np.zeros(3)},
        OGBENCH,
        renamed(terminations="terminals", truncations="timeouts") | {"masks": OGBENCH["masks"]},
        CLEAN | {"truncations": np.arange(8) == 4},
        CLEAN | {"truncations": CLEAN["truncations"] | (np.arange(8) == 2)},
    ],
    ids=[
        *("clean", "d4rl", "short names", "dones and timeouts", "dones and terminals", "no truncations"),
        *("last observations inline", "columns", "one column", "unused arrays", "ogbench", "d4rl with masks"),
        *("no last flag", "both flags"),
    ],
)
def test_a_file_reads_like_the_clean_one(arrays, spec, capsys):
    dataset = load(arrays, spec)
    assert as_lists(dataset) == EPISODES
    assert str(dataset.spec.action) == "Discrete(3)"
    assert not capsys.readouterr().err


def test_without_next_observations_only_a_truncated_episodes_last_step_is_lost_and_that_is_said(capsys):
    assert as_lists(load(without("next_observations"))) == [
        ([0, 1, 2, 2], [0, 1, 2], [1, 2, 3], True),
        ([10, 11], [2], [4], False),
        ([20, 20], [0], [6], True),
        ([30, 31], [1], [7], False),
    ]
    assert "left out (2 in all)" in capsys.readouterr().err


@pytest.mark.parametrize("is_compact", [False, True])
def test_an_ogbench_recording_goes_on_after_a_termination_and_ends_without_one(is_compact):
    """Two recordings of three steps, of which the first reaches the goal at its second step."""
    seen = np.float32([0, 1, 2, 3, 10, 11, 12, 13])[:, None]
    arrays = {"observations": seen, "actions": np.zeros(8, int), "rewards": np.zeros(8), "masks": np.arange(8) != 1}
    arrays["terminals"], valid = np.arange(8) % 4 >= 2, np.arange(8) % 4 < 3
    if is_compact:
        arrays["valids"] = valid
    else:
        arrays = {name: values[valid] for name, values in arrays.items()} | {"next_observations": seen[valid] + 1}
    steps = to_transitions(load(arrays).episodes, SPEC, Transitions(n_step=1, discount=1.0))
    assert steps.observation[:, 0].tolist() == [0, 1, 2, 10, 11, 12]
    assert steps.discount.tolist() == [1, 0, 1, 1, 1, 1]
    assert (steps.next_observation - steps.observation)[steps.discount > 0, 0].tolist() == [1] * 5


@pytest.mark.parametrize(("name", "kind"), [("log.csv", "a .csv file"), ("log.HDF5", "a .hdf5 file")])
def test_a_file_of_another_format_is_named_with_what_is_needed(name, kind, refused):
    Path(name).write_text("price,power\n1,2\n")
    with refused(name, kind, "troupe import", "numpy.savez") as error:
        load_dataset(name, None, None)
    assert "damaged" not in str(error.value)


def test_rows_that_do_not_join_are_found_anywhere_in_a_long_file(capsys):
    now = np.arange(3000, dtype=np.float32)[:, None] % 1024 / 20
    arrays = {"observations": now, "next_observations": now + 0.05, "actions": np.zeros(3000, int)}
    arrays |= {"rewards": np.zeros(3000), "terminals": np.zeros(3000)}
    assert [len(episode.rewards) for episode in load(arrays).episodes] == [1024, 1024, 952]
    assert len(load({name: values[50::-1] for name, values in arrays.items()}).episodes) == 51
    assert "most rows do not follow" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (without("terminations", "truncations") | {"dones": DONES}, ["dones", "time limit", "Add truncations"]),
        (without("terminations", "truncations"), ["where its episodes end", "It has actions"]),
        (without("terminations"), ["which episodes terminated", "Add terminations"]),
        (without("next_observations", "truncations"), ["neither next_observations nor truncations"]),
        (CLEAN | {"masks": 1.0 - DONES}, ["masks", "terminations", "disagree at row 4"]),
        (renamed(observations="obs") | {"states": CLEAN["observations"]}, ["both obs and states"]),
        (CLEAN | {"observations": np.array([{"a": 1}] * 8)}, ["holds objects", "observations/KEY"]),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(arrays, words, refused):
    with refused(*words):
        load(arrays)


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_minaris_other_storages_open_or_name_the_extra(storage, monkeypatch, refused):
    buffers = [
        minari.data_collector.EpisodeBuffer(
            id=index,
            observations=np.float32(seen)[:, None],
            actions=np.array(did),
            rewards=got,
            terminations=[False] * (len(got) - 1) + [end],
            truncations=[False] * (len(got) - 1) + [not end],
        )
        for index, (seen, did, got, end) in enumerate(EPISODES)
    ]
    spaces = {"observation_space": gymnasium.spaces.Box(-99, 99, (1,)), "action_space": gymnasium.spaces.Discrete(3)}
    minari.create_dataset_from_buffers("toy-v0", buffers, data_format=storage, **spaces)
    folder = str(Path("minari/toy-v0").rename("s3:[a*] {b}\\'c\""))
    assert as_lists(load_dataset(folder, SPEC, "toy")) == EPISODES
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with refused(f"stored as {storage}", "'minari' extra"):
        load_dataset(folder, SPEC, "toy")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"minari_version": "0.9.0"}, ["Minari 0.9.0", "--upgrade minari"]),
        ({"data_format": "zarr"}, ["stored as zarr"]),
    ],
)
def test_a_newer_minari_format_is_not_called_damaged(change, words, refused):
    write_minari("folder", load(CLEAN), None)
    file = Path("folder/data/metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with refused(*words) as error:
        load_dataset("folder", SPEC, "toy")
    assert "damaged" not in str(error.value)


def test_the_extra_can_download_and_excludes_the_minari_that_cannot_record():
    wanted = Requirement(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["minari"][0]
    )
    assert "hf" in wanted.extras
    assert "0.5.3" not in wanted.specifier  # it has no `jpeg_encoding`


def minari_episode(terminations, truncations):
    steps = len(terminations)
    buffer = minari.data_collector.EpisodeBuffer(
        id=0,
        observations=np.arange(steps + 1, dtype=np.float32)[:, None],
        actions=np.zeros(steps, int),
        rewards=list(range(steps)),
        terminations=list(map(bool, terminations)),
        truncations=list(map(bool, truncations)),
    )
    spaces = {"observation_space": gymnasium.spaces.Box(-99, 99, (1,)), "action_space": gymnasium.spaces.Discrete(3)}
    minari.create_dataset_from_buffers("toy-v0", [buffer], **spaces)
    return load_dataset("toy-v0", SPEC, "toy")


def test_a_termination_inside_a_minari_episode_ends_an_episode():
    assert as_lists(minari_episode([0, 1, 0], [0, 0, 1])) == [
        ([0, 1, 2], [0, 0], [0, 1], True),
        ([2, 3], [0], [2], False),
    ]


def test_a_truncation_inside_a_minari_episode_is_refused(refused):
    with refused("episode 0", "truncated at step 1"):
        minari_episode([0, 0, 1], [0, 1, 0])


@pytest.mark.parametrize("lacking", ["observation_space", "action_space"])
def test_reading_a_minari_dataset_without_spaces_calls_nothing_that_it_names(lacking, refused):
    write_minari("folder", load(CLEAN), None)
    file = Path("folder/data/metadata.json")
    metadata = json.loads(file.read_text())
    del metadata[lacking]
    entry_point = f"{recorded_tasks.__name__}:leave_a_mark"
    file.write_text(
        json.dumps(metadata | {"env_spec": gymnasium.envs.registration.EnvSpec("T-v0", entry_point).to_json()})
    )
    with refused(lacking, "--env"):
        load_dataset("folder", None, None)
    assert as_lists(load_dataset("folder", SPEC, "toy")) == EPISODES
    assert not Path("called").exists()


def in_parts(root, *names):
    roots = [root, f"next_{root}"] if root == "observations" else [root]
    return without(*roots) | {f"{each}/{name}": CLEAN[each] + (name == "b") for each in roots for name in names}


def test_parts_are_matched_by_name_and_none_that_counts_is_left_over(refused):
    box, choice, spaces = gymnasium.spaces.Box(-99, 99, (1,)), gymnasium.spaces.Discrete(3), gymnasium.spaces
    only_b = make_spec(spaces.Dict(b=box), choice, "toy")
    assert load(in_parts("observations", "a", "b"), only_b).episodes[0].observations["b"][0] == 1
    with refused("no array 'observations/b'"):
        load(in_parts("observations", "a"), only_b)
    write_minari("folder", load(in_parts("observations", "a"), make_spec(spaces.Dict(a=box), choice, "toy")), None)
    with refused("observation/a", "missing in toy"):
        load_dataset("folder", only_b, "toy")
    with refused("actions/c", "no such part"):
        load(in_parts("actions", "a", "c"), make_spec(box, spaces.Dict(a=choice), "toy"))
    with refused("observations/2", "no such part"):
        load(in_parts("observations", "0", "1", "2"), make_spec(spaces.Tuple([box, box]), choice, "toy"))


def test_masks_need_as_many_rows_as_the_observations(refused):
    masks = {"action_masks": np.ones((8, 3))}
    with refused("no array 'next_action_masks'"):
        load(CLEAN | masks, spec=None)
    assert load(without("next_observations") | masks, spec=None).episodes[0].observations["action_mask"].shape == (4, 3)
