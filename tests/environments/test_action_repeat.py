"""`--env-args action_repeat=N`."""

import contextlib

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
import toys
from kit import train_small

from troupe.configs import RunConfig
from troupe.environments.opening import open_environment
from troupe.environments.suites.sources import EnvironmentSource
from troupe.experiments import evaluate, export_policy, load_policy


def steps_of(env, count, workers=0, **arguments):
    with contextlib.closing(
        open_environment(RunConfig(env=env, env_args=arguments, env_workers=workers), 1, [0])
    ) as batch:
        return [batch.step(batch.spec.blank_action(1)) for _ in range(count)]


def test_a_run_takes_fewer_steps_for_the_same_episode():
    train_small("ppo", env="Pendulum-v1", env_args={"action_repeat": 4}, steps=16, eval_episodes=0, out="run")
    played = evaluate("run", episodes=2)
    assert played.lengths == (50, 50) and played.mean_return < -500


@pytest.mark.parametrize(
    ("env", "arguments", "workers"),
    [("toys:Counter", {"terminates": True}, 0), ("toys:Counter", {"terminates": True}, 1), ("pure_toys:Clock", {}, 0)],
)
def test_rewards_add_up_and_a_repeat_stops_at_the_episodes_end(env, arguments, workers):
    steps = steps_of(env, 4, workers, length=5, action_repeat=2, **arguments)
    found = [(step.observation[0, 0], step.reward[0], step.discount[0], step.last()[0]) for step in steps]
    assert found == [(2, 3, 1, False), (4, 7, 1, False), (5, 5, 0, True), (2, 3, 1, False)]


def test_a_time_limit_counts_the_environments_own_steps():
    last = steps_of("pure_toys:Clock", 2, max_episode_steps=4, length=9, action_repeat=3)[-1]
    assert (last.reward[0], last.discount[0], last.last()[0]) == (4, 1, True)


class OwnRepeat(toys.Counter):
    def __init__(self, action_repeat):
        super().__init__(length=action_repeat)


gymnasium.register("OwnRepeat-v0", OwnRepeat)


@pytest.mark.parametrize("env", [f"{__name__}:OwnRepeat", "OwnRepeat-v0"])
def test_an_environment_that_takes_the_argument_gets_it(env):
    assert np.ravel([step.last() for step in steps_of(env, 3, action_repeat=3)]).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env_args": {"action_repeat": 0}}, "action_repeat must be at least 1"),
        ({"env": "pure_toys:Masked"}, "could repeat one that is forbidden"),
        ({"env": "Taxi"}, "could repeat one that is forbidden"),
        ({"env": "pure_toys:Clock", "info": ["time"]}, "--info needs every step"),
        ({"env": "pure_toys:Clock", "env_args": {"action_repeat": 2, "nan_at": 1}}, "the reward"),
    ],
)
def test_what_a_repeat_would_hide_is_refused(settings, words, refused):
    run = RunConfig(**{"env": "toys:Cue", "env_args": {"action_repeat": 2}} | settings)
    with refused(words), contextlib.closing(open_environment(run, 1, [0])) as batch:
        batch.step(batch.spec.blank_action(1))


HELD = {"env_args": {"continuous": True, "action_repeat": 3}, "core": "gru", "core_size": 4, "steps": 32}
SEEN = np.linspace(-1, 1, 7, dtype=np.float32)[:, None]


def decisions_of(run):
    """The action at each of the environment's steps, where the policy sees only every third observation."""
    policy = load_policy(run, action_repeat=1)
    decisions = np.array([policy(each) for each in SEEN[::3]])
    assert len(np.unique(decisions)) == 3
    return np.repeat(decisions, 3, axis=0)[: len(SEEN)]


def test_a_loaded_policy_holds_each_action_as_in_training(trained, refused):
    policy = load_policy(run := trained("ppo", **HELD))
    actions = np.array([policy(each) for each in SEEN])
    assert actions[0] == actions[2] != actions[3] == actions[5] != actions[6]
    np.testing.assert_allclose(actions, decisions_of(run), atol=1e-6)
    policy.reset()
    policy(SEEN[[1, 1]])
    policy.reset(np.array([True, False]))  # in the middle of a repeat
    again = policy(SEEN[[0, 0]])
    assert again[0] == pytest.approx(actions[0], abs=1e-6) and again[1] != again[0]
    with refused("holds each action", "policy.step", "action_repeat=1"):
        jax.jit(policy)(SEEN[0])


def test_an_exported_policy_holds_each_action_as_in_training(trained):
    expected = decisions_of(run := trained("ppo", **HELD))
    exported = jax.export.deserialize(bytearray(export_policy(run, "policy.jax").read_bytes()))
    session = onnxruntime.InferenceSession(export_policy(run, "policy.onnx"))
    state = np.zeros(exported.in_avals[-1].shape, np.float32)
    states = state[None]
    for observation, wanted in zip(SEEN, expected, strict=True):
        action, state = exported.call(observation, state)
        actions, states = session.run(["action", "next_state"], {"observation": observation[None], "state": states})
        np.testing.assert_allclose([action, actions[0]], [wanted] * 2, atol=1e-5)


def test_a_discrete_policy_without_memory_holds_its_action_too(trained):
    policy = load_policy(trained("ppo"), action_repeat=2)
    assert [policy([cue]) for cue in (1, -1, -1, 1, 1)] == [6, 6, 5, 5, 6]
    assert np.ndim(jax.jit(policy.value)(SEEN[0])) == 0


def test_a_policy_holds_nothing_where_the_environment_repeats_by_itself():
    run = train_small("ppo", env=OwnRepeat, env_args={"action_repeat": 3}, steps=16, eval_episodes=0)
    assert load_policy(run).action_repeat == 1


def test_troupe_repeats_the_actions_of_a_dm_control_task_whose_id_another_package_has_registered(monkeypatch):
    twin = gymnasium.envs.registration.EnvSpec("dm_control/cheetah-run-v0", entry_point=lambda **arguments: None)
    monkeypatch.setitem(gymnasium.registry, twin.id, twin)
    source, repeat = EnvironmentSource("dm_control/cheetah-run", {"action_repeat": 2}).without_repeat()
    assert (source.arguments, repeat) == ({}, 2)
