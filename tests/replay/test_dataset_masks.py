"""Action masks go from an environment into a dataset, and from there into what is learned."""

import gymnasium
import minari
import numpy as np
import pytest
import worlds
from kit import some_of, train_small

from troupe.agents import build
from troupe.agents.building.plan import plan_run
from troupe.configs.layers import Layer, settle
from troupe.environments.opening import probe_spec
from troupe.environments.specs.spaces import flatten
from troupe.experiments import load_policy, record, save_run
from troupe.replay.datasets.loading import load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOLL, OPEN_LANE = "recorded_tasks:Toll", {"action_mask": np.int8([0, 0, 1])}


def untrained(folder, agent, env, **settings):
    parts = build(agent, env, hidden_sizes=[4], **settings)
    save_run(parts, parts.learner(parts.table()), folder)
    return folder


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("runs") / "driver", "dqn", TOLL)


def test_dqn_takes_no_value_from_a_forbidden_action_of_a_recorded_step(driver):
    record(driver, "toll.npz", episodes=20)
    run = train_small("dqn", env=None, dataset="toll.npz", n_step=1, steps=1500)
    assert load_policy(run).action_values(0, OPEN_LANE)[2] == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize(("field", "name"), [("demonstrations", "toll.npz"), ("dataset", "toll-v0")])
def test_recorded_masks_reach_the_table_with_both_observations(field, name, driver):
    record(driver, name, episodes=20)
    table = build("dqn", TOLL, **{field: name}, n_step=1).table()
    items = table["items" if field == "dataset" else field].sample(100).items
    for seen in (items.observation, items.next_observation):
        np.testing.assert_array_equal(seen["action_mask"], np.tile(OPEN_LANE["action_mask"], (100, 1)))


@pytest.mark.parametrize("form", some_of(worlds.FORMS, lambda form: form == "dict"))
def test_a_mask_of_any_form_is_read_as_it_was_recorded(form):
    run, read = untrained("run", "ppo", "worlds:Masked", env_args={"form": form}), []
    for name in ("masked.npz", "masked-v0"):
        record(run, name, episodes=3, random_fraction=1)
        for spec in (load_policy(run).spec, None):
            dataset = load_dataset(name, spec, None)
            masks = flatten(dataset.spec.observation["action_mask"], dataset.episodes[2].observations["action_mask"])
            read.append(np.concatenate(masks, axis=1).tolist())
    assert all(each == read[0] for each in read)
    share = np.mean(read[0])  # with two entries for each switch, exactly one of them is allowed
    assert len(read[0]) == 5 and (share == 0.5 if form == "switches, off and on" else 0 < share < 0.5)


def test_masks_that_minaris_collector_kept_are_read():
    env = minari.DataCollector(
        gymnasium.make(gymnasium.envs.registration.EnvSpec("Masked-v1", "worlds:Masked")), record_infos=True
    )
    masks = [env.reset(seed=0)[1]["action_mask"]]
    for _ in range(4):
        masks.append(env.step(2 + masks[-1].argmax())[-1]["action_mask"])
    env.create_dataset("collected-v0")
    (episode,) = load_dataset("collected-v0", None, None).episodes
    np.testing.assert_array_equal(episode.observations["action_mask"], masks)


def without_masks(driver):
    record(driver, "toll.npz", episodes=4)
    np.savez("plain.npz", **{name: values for name, values in np.load("toll.npz").items() if "masks" not in name})


def test_data_without_the_environments_masks_is_refused_where_values_would_be_wrong(driver, refused):
    without_masks(driver)
    for agent, field in [("dqn", "demonstrations"), ("dqn", "dataset"), ("crr", "dataset")]:
        with refused("plain.npz", "no action masks", "troupe record", "--action-masks ignore"):
            build(agent, TOLL, **{field: "plain.npz"})
    assert build("bc", TOLL, dataset="plain.npz").spec.has_mask
    for name in ("plain.npz", "toll.npz"):
        assert not build("dqn", TOLL, dataset=name, action_masks="ignore").spec.has_mask
        assert not build("dqn", dataset=name, action_masks="ignore").spec.has_mask


def test_a_resumed_run_checks_its_datas_masks_too(driver, refused):
    without_masks(driver)
    run, config = settle("crr", [Layer({"env": TOLL, "dataset": "plain.npz"})])
    with refused("plain.npz", "no action masks"):
        plan_run(run, config, stored=probe_spec(run))


def test_an_action_that_its_own_mask_forbids_is_refused(driver, refused):
    record(driver, "toll.npz", episodes=4)
    np.savez("wrong.npz", **dict(np.load("toll.npz")) | {"actions": np.array([2, 2, 2, 0, 2, 2, 2, 2])})
    with refused("episode 1", "step 1", "mask forbids"):
        build("bc", dataset="wrong.npz")
