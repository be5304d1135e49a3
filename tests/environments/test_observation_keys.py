import warnings

import minari
import numpy as np
import pytest
import worlds
from kit import train_small

from troupe.agents import build
from troupe.configs.run import RunConfig
from troupe.environments.opening import probe_spec
from troupe.environments.specs.spaces import by_path
from troupe.experiments import load_policy, record


def paths(spec):
    return list(by_path(spec.observation, ""))


def collect(kind, env):
    """Random steps, stored as a user would, text and all."""
    if kind == "minari":
        env = minari.DataCollector(env)
    rows, (observation, _) = [], env.reset(seed=0)
    for step in range(8):
        following, reward, ended, _, _ = env.step(step % 2)
        rows.append({"actions": step % 2, "rewards": reward, "terminations": ended, "truncations": False})
        for root, seen in (("observations", observation), ("next_observations", following)):
            mission, view = seen if isinstance(seen, tuple) else seen.values()
            first, second = ("0", "1") if isinstance(seen, tuple) else ("mission", "view")
            rows[-1] |= {f"{root}/{first}": mission} | {f"{root}/{second}/{key}": view[key] for key in view}
        observation = env.reset(seed=step)[0] if ended and step < 7 else following
    if kind == "minari":
        with warnings.catch_warnings(action="ignore"):
            env.create_dataset("wordy-v0")
        return "wordy-v0", rows
    np.savez("wordy.npz", **{name: np.array([row[name] for row in rows]) for name in rows[0]})
    return "wordy.npz", rows


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ([], ["observation/mission is Text", "--observation-keys view/codes"]),
        (["view"], ["observation/view/label is Text", "--observation-keys view/codes"]),
        (["view/code"], ["observation/view has no part 'code'", "Did you mean codes?"]),
        (["view/codes/x"], ["no parts to choose from"]),
    ],
)
def test_a_refusal_says_which_keys_to_keep(keys, words, refused):
    with refused(*words):
        build("ppo", worlds.Wordy(), observation_keys=keys)


def test_a_mask_is_kept_without_being_named():
    run = RunConfig(env="worlds:Masked", env_args={"where": "observation"}, observation_keys=("x",))
    assert probe_spec(run).has_mask


def test_the_kept_part_is_learned_from_and_a_loaded_policy_takes_the_whole_observation():
    settings = {"env": "worlds:Wordy", "env_args": {"as_tuple": True}, "observation_keys": ["1/codes"]}
    run = train_small("ppo", **settings, steps=2000, out="run")
    policy = load_policy(run)
    assert [policy(("go", {"codes": np.full(3, code), "label": "door"})) for code in (1, 2)] == [0, 1]
    assert build("ppo", worlds.Wordy(True), observation_keys=["1/codes"]).spec.to_json() == policy.spec.to_json()
    for name in ("recorded.npz", "recorded-v0"):
        record(run, name, episodes=2)
        assert paths(build("bc", dataset=name, **settings).spec) == ["/1/codes"]


@pytest.mark.parametrize(("kind", "as_tuple"), [("npz", False), ("npz", True), ("minari", False), ("minari", True)])
def test_a_dataset_with_text_trains_on_the_kept_parts(kind, as_tuple, refused):
    (name, rows), key = collect(kind, worlds.Wordy(as_tuple)), "1/codes" if as_tuple else "view/codes"
    with refused(f"--observation-keys {key}"):
        build("bc", dataset=name)
    for env in (None, worlds.Wordy(as_tuple)):
        parts = build("bc", env, dataset=name, observation_keys=[key], validation_fraction=0)
        assert paths(parts.spec) == [f"/{key}"]
        (kept,) = parts.plan.data.training.observation.values()
        assert sorted(kept["codes"].tolist()) == sorted(row[f"observations/{key}"].tolist() for row in rows)


@pytest.mark.parametrize(
    ("env", "keys", "expected"),
    [
        ("MiniGrid-Empty-5x5-v0", ("image", "direction"), ["/direction", "/image"]),
        ("Taxi", (), ["/action_mask", "/observation"]),
        ("parking-v0", (), ["/achieved_goal", "/desired_goal", "/observation"]),
    ],
)
def test_other_packages_environments_are_found_by_id(env, keys, expected):
    assert paths(probe_spec(RunConfig(env=env, observation_keys=keys))) == expected
