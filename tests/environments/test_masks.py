import contextlib
import json
import shutil

import gymnasium
import jax
import numpy as np
import pytest
import worlds
from batches import batch_of, play
from kit import ROOT, rows_of, summary_of, train_small

from troupe.agents import build
from troupe.configs import RunConfig
from troupe.configs.agent import NetworkConfig
from troupe.environments import Space
from troupe.environments.opening import open_environment
from troupe.environments.specs.masks import allowed_actions
from troupe.environments.specs.spaces import map_spaces
from troupe.experiments import evaluate, export_policy, load_policy, record, resume
from troupe.experiments.results.loading import load_all
from troupe.networks import stochastic_policy
from troupe.runtime.seeds import Stream

STORED = ROOT / "tests" / "data" / "format-1-environments"
TINY = {"hidden_sizes": [8], "steps": 1000}


def sampler(spec):
    network = stochastic_policy(spec, NetworkConfig(hidden_sizes=(4,)))
    params = jax.jit(network.init)(jax.random.key(0))
    return jax.jit(lambda observation, seed: network(params, observation).sample(jax.random.key(seed)))


@pytest.mark.parametrize("where", ["info", "observation", "method"])
@pytest.mark.parametrize("form", worlds.FORMS)
def test_each_form_of_mask_allows_the_one_action_that_it_was_made_for(form, where):
    def only_choice(space, allowed):
        if allowed is None:
            return space.blank_action(8)
        assert (allowed.sum(axis=-1) == 1).all()
        return allowed.argmax(axis=-1).reshape(space.blank_action(8).shape)

    with batch_of("worlds:Masked", 8, form=form, where=where, strict=True) as environment:
        spec = environment.spec
        for _ in range(6):
            environment.step(map_spaces(only_choice, spec.action, allowed_actions(spec, environment.observation)))


@pytest.mark.parametrize(("form", "where"), [("one choice", "info"), ("dict", "observation"), ("tuple", "method")])
def test_a_new_policy_takes_the_one_allowed_action(form, where):
    with batch_of("worlds:Masked", 8, form=form, where=where) as environment:
        sample = sampler(environment.spec)
        for seed in range(6):
            actions = jax.device_get(sample(environment.observation, seed))
            assert not environment.step(actions).reward.any()
        assert any(step.reward.any() for step in play(environment, 3)), "other actions must pay, or this proves nothing"


@pytest.mark.parametrize(
    ("action", "mask", "taken"),
    [
        ("switches", [1, 0, 1], [{0, 1}, {0}, {0, 1}]),
        ("switches", [[0, 1], [1, 0], [1, 1]], [{1}, {0}, {0, 1}]),
        ("dials", [0, 1, 0, 0, 0, 1, 0, 0, 1], [{1}, {1, 2, 3}, {0, 3}]),
    ],
)
def test_every_allowed_choice_is_taken_and_a_dial_with_none_allows_all(action, mask, taken):
    with batch_of("worlds:FixedMask", 100, mask=mask, action=action) as environment:
        spec = environment.spec
        actions = np.asarray(sampler(spec)(environment.observation, 0))
    assert [set(column) for column in map_spaces(Space.to_raw_action, spec.action, actions).T.tolist()] == taken


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("FixedMask", {"action": "dials", "mask": [1] * 8}, ["has 8 entries", ": 9", "--action-masks ignore"]),
        ("FixedMask", {"action": "unsorted", "mask": [1] * 5}, ["turn, door or door, turn"]),
        ("FixedMask", {"action": "unsorted", "mask": {"doors": [1] * 3}}, ["part 'doors'"]),
        ("FixedMask", {"mask": [2, 2, 1]}, ["action_mask is array([2, 2, 1])"]),
        ("FixedMask", {"mask": ["a", "b", "c"]}, ["action_mask is array(['a'"]),
        ("Masked", {"where": "steps"}, ["step 1", "first reset gave none"]),
        ("Masked", {"where": "resets"}, ["step 1", "no 'action_mask'"]),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(name, arguments, words, refused):
    with refused(*words), batch_of(f"worlds:{name}", **arguments) as environment:
        play(environment, 2)


def test_masks_reach_through_wrappers_workers_and_envpool():
    with batch_of("worlds:Masked-v0", 3, workers=1, where="method") as environment:
        for _ in range(5):
            assert not environment.step(environment.observation["action_mask"].argmax(axis=1)).reward.any()
    with batch_of("envpool/Play2048-v1", 32) as environment:
        assert set(environment.observation["action_mask"].ravel()) == {0, 1}
        for _ in range(10):  # a move that is not allowed would end the game
            assert not environment.step(environment.observation["action_mask"].argmax(axis=1)).last().any()


def test_a_mask_in_info_holds_from_training_to_export(capsys, refused):
    run = train_small("dqn", env="worlds:Masked", env_args={"strict": True}, out="run", steps=128)
    assert resume(run, steps=192, quiet=True).eval_return == 0
    assert evaluate(run, env_args={"where": "method", "strict": True}).mean_return == 0
    assert record(run, "data.npz", episodes=6, random_fraction=0.5).mean_return == 0
    assert np.load("data.npz")["observations"].shape == (24, 1)
    policy, exported = load_policy(run), jax.export.deserialize(bytearray(export_policy(run).read_bytes()))
    for allowed, mask in enumerate(np.eye(4, dtype=np.int8), start=2):
        assert policy(worlds.BLANK, {"action_mask": mask}) == allowed
        assert exported.call({"observation": worlds.BLANK, "action_mask": mask}) == allowed
    assert "warning" not in capsys.readouterr().err
    with refused("policy(observation, info)"):
        policy(worlds.BLANK)

    cloned = train_small("bc", dataset="data.npz", env=None, steps=10, out="clone")
    assert evaluate(cloned, env="worlds:Masked").mean_return == 0
    assert build("bc", "worlds:Masked", dataset="data.npz").spec.to_json() == policy.spec.to_json()


def test_a_policy_that_never_saw_a_mask_does_not_play_past_one(refused):
    parts = build("dqn", worlds.World(), **TINY)
    with refused("action mask in info"):
        parts.policy(parts.learner(parts.table()))(worlds.BLANK, {"action_mask": np.int8([0, 1])})


def test_masks_can_be_ignored():
    run = RunConfig(env="worlds:Masked", action_masks="ignore")
    with contextlib.closing(open_environment(run, 4, [0])) as environment:
        assert not environment.spec.has_mask and environment.observation.shape == (4, 1)
        assert any(step.reward.any() for step in play(environment, 3)), "a masked action pays"


def test_a_users_network_gets_the_environments_own_observation():
    shapes = []

    def network(observation):
        shapes.append(observation.shape[1:])
        return observation

    assert build("ppo", "worlds:Masked", network=network).spec.has_mask
    assert set(shapes) == {(1,)}


def test_an_actor_takes_masks_from_info_and_refuses_to_go_without(refused):
    env = worlds.Masked(strict=True)
    env.reset(seed=5)
    numbers = env.np_random.bit_generator.state
    parts = build("dqn", env, **TINY)
    assert env.np_random.bit_generator.state == numbers
    assert parts.spec.to_json() == build("dqn", "worlds:Masked", **TINY).spec.to_json()
    learner = parts.learner(parts.table())
    actor = parts.actor(learner)
    observation, info = env.reset()
    with refused("select_action(observation, info)", "action_masks()", "action_masks='ignore'"):
        actor.select_action(observation)
    for _ in range(4):
        observation, *outcome, info = env.step(actor.select_action(observation, info))
        actor.observe(observation, *outcome, info)

    same_step = gymnasium.vector.AutoresetMode.SAME_STEP
    envs = gymnasium.vector.SyncVectorEnv([lambda: worlds.Masked("dict", strict=True)] * 3, autoreset_mode=same_step)
    parts = build("ppo", envs, **TINY)
    actor = parts.actor(parts.learner(parts.table()), num_envs=3)
    observation, info = envs.reset(seed=0)
    for _ in range(9):
        observation, *outcome, info = envs.step(actor.select_action(observation, info))
        actor.observe(observation, *outcome, info)
    assert actor.env_steps == 27


@pytest.mark.parametrize("name", ["mask-in-info", "masked-dials", "small-codes"])
def test_a_run_stored_before_these_readings_scores_as_it_did_and_resumes_without_them(name):
    shutil.copytree(STORED / name, "run")
    plan, vectors, _ = load_all("run", "last")
    played = plan.evaluator(12)(plan.for_policy(vectors), (0, Stream.EVALUATION))  # the episodes that were stored
    assert list(played.returns) == json.loads((STORED / "returns.json").read_text())[name]
    before = summary_of("run")
    assert resume("run", steps=192, quiet=True).learner_steps > before["learner_steps"]
    assert rows_of("run")[-1]["episode_return"] > 0
    spec = load_policy("run").spec
    assert not spec.has_mask
    assert "holds_codes" not in json.dumps(spec.to_json())
