"""gymnax, Pgx, Jumanji and Brax."""

import jax
import numpy as np
import pytest
from kit import on_request, train_small

from troupe.configs.run import RunConfig
from troupe.environments.pure.batch import PureBatch
from troupe.environments.pure.opening import open_pure


def opened(name, **arguments):
    return open_pure(RunConfig(env=name, env_args=arguments))


def first_allowed(observation):
    return observation["action_mask"][0].argmax()


def first_episode(env, choose, most=60):
    """The observations acted on, and the results, of one environment up to its first end."""
    batch = PureBatch(env, 1)
    state, step, steps = jax.jit(batch.reset)(jax.random.key(0)), jax.jit(batch.step), []
    while not (steps and steps[-1][1].last[0]):
        assert len(steps) < most
        observation = jax.device_get(state.observation)
        blank = env.spec.blank_action(1)
        state, result = step(jax.random.key(len(steps) + 1), state, (blank + choose(observation)).astype(blank.dtype))
        steps.append((observation, jax.device_get(result)))
    return steps


@pytest.mark.parametrize(
    ("name", "arguments", "choose"),
    [
        ("gymnax/CartPole-v1", {"max_episode_steps": 3}, lambda _: 1),
        ("gymnax/CartPole-v1", {"max_steps_in_episode": 3}, lambda _: 1),
        ("pure_envs:gymnax_pair", {"max_episode_steps": 3}, lambda _: 1),
        ("pure_envs:Count", {"max_episode_steps": 3}, lambda _: 0),
        ("pgx/minatar-breakout", {"max_episode_steps": 3}, lambda _: 0),
        ("jumanji/Snake-v1", {"time_limit": 3}, first_allowed),  # which Jumanji calls a termination
        ("jumanji/Knapsack-v1", {"max_episode_steps": 3}, first_allowed),
        ("brax/fast", {"max_episode_steps": 3}, lambda _: 1),
        ("pure_envs:brax_created", {}, lambda _: 1),
    ],
)
def test_a_time_limit_keeps_the_discount(name, arguments, choose):
    assert [result.discount[0] for _, result in first_episode(opened(name, **arguments), choose)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "arguments", "choose"),
    [
        ("gymnax/CartPole-v1", {}, lambda _: 1),
        ("gymnax/Breakout-MinAtar", {}, lambda _: 1),
        ("pgx/minatar-breakout", {}, lambda _: 1),
        ("jumanji/Snake-v1", {}, lambda _: 0),  # up, and into the wall
        pytest.param("brax/inverted_pendulum", {"backend": "spring"}, lambda _: 1, marks=on_request),
    ],
)
def test_a_termination_has_no_discount(name, arguments, choose):
    *going_on, last = (result.discount[0] for _, result in first_episode(opened(name, **arguments), choose))
    assert (set(going_on) | {1}, last) == ({1}, 0)


def test_a_snake_that_dies_at_its_time_limit_has_terminated():
    length = len(first_episode(opened("jumanji/Snake-v1"), lambda _: 0))
    assert first_episode(opened("jumanji/Snake-v1", max_episode_steps=length), lambda _: 0)[-1][1].discount[0] == 0


@pytest.mark.parametrize("name", ["gymnax/CartPole-v1", "pure_envs:gymnax_wrapped"])
def test_the_last_observation_shows_the_fallen_pole(name):
    assert abs(first_episode(opened(name), lambda _: 1)[-1][1].observation[0, 2]) > np.radians(12)


def test_a_brax_environment_that_resets_by_itself_still_shows_its_last_observation():
    speeds = [result.observation[0, 1] for _, result in first_episode(opened("pure_envs:brax_created"), lambda _: 1)]
    np.testing.assert_allclose(speeds, [0.02, 0.04, 0.06], rtol=1e-5)


def test_arguments_reach_gymnaxs_constructor_and_parameters():
    assert opened("gymnax/Breakout-MinAtar", use_minimal_action_set=False).spec.num_actions == 6
    (before, result), *_ = first_episode(opened("gymnax/CartPole-v1", tau=0.5), lambda _: 1)
    assert result.observation[0, 0] == pytest.approx(before[0, 0] + 0.5 * before[0, 1])


def test_pgx_masks_the_moves_that_would_lose_at_once():
    steps = first_episode(opened("pgx/2048", max_episode_steps=25), first_allowed)
    assert len(steps) == 25 and min(result.reward[0] for _, result in steps) == 0
    assert not all(observation["action_mask"].all() for observation, _ in steps)


def test_a_jumanji_mask_over_combinations_makes_them_one_choice():
    env = opened("jumanji/Minesweeper-v0")
    assert env.spec.num_actions == 100 and env.spec.has_mask
    _, result = first_episode(env, lambda _: 37)[0]
    assert np.argwhere(result.observation["board"][0] >= 0).tolist() == [[3, 7]]
    assert np.flatnonzero(result.observation["action_mask"][0] == 0).tolist() == [37]


def test_a_jumanji_action_has_no_more_choices_than_its_mask():
    assert opened("jumanji/MultiCVRP-v0").spec.action.categories.tolist() == [21, 21]


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("gymnax/Cartpole-v2", {}, ["gymnax/CartPole-v1"]),
        ("gymnax/CartPole-v1", {"gravty": 1}, ["gravity"]),
        ("gymnax/CartPole-v1", {"gravity": "low"}, ["text"]),
        ("gymnax/CartPole-v1", {"max_episode_steps": 0}, ["above 0"]),
        ("pgx/tic_tac_toe", {}, ["2 players", "pgx/2048"]),
        ("pgx/2049", {}, ["pgx/2048"]),
        ("jumanji/Snake", {}, ["jumanji/Snake-v1"]),
        ("jumanji/Snake-v1", {"num_row": 4}, ["num_rows"]),
        ("jumanji/LevelBasedForaging-v0", {}, ["2 agents"]),
        ("brax/hoper", {}, ["brax/hopper"]),
        ("brax/inverted_pendulum", {"backend": "rubber"}, ["backend", "positional"]),
    ],
)
def test_what_cannot_be_made_is_refused_by_name(name, arguments, words, refused):
    with refused(*words):
        opened(name, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("pgx/2048", {}, marks=on_request),
        ("jumanji/Knapsack-v1", {}),
        pytest.param("jumanji/Maze-v0", {}, marks=on_request),  # nested
        pytest.param("brax/inverted_pendulum", {"backend": "spring"}, marks=on_request),
        ("brax/fast", {}),
    ],
)
def test_a_task_of_each_suite_trains(name, arguments):
    result = train_small("ppo", env=name, env_args=arguments | {"max_episode_steps": 20})
    assert result.learner_steps == 64 and np.isfinite(result.eval_return)


def every_id(suite):
    if suite == "gymnax":
        return pytest.importorskip("gymnax").registered_envs
    if suite == "pgx":
        return [name for name in pytest.importorskip("pgx").available_envs() if name.startswith(("2048", "minatar"))]
    if suite == "jumanji":
        return sorted(pytest.importorskip("jumanji").registered_environments())
    return list(pytest.importorskip("brax.envs")._envs)


@on_request
@pytest.mark.parametrize("suite", ["gymnax", "pgx", "jumanji", "brax"])
def test_every_id_gives_what_its_spaces_declare(suite):
    downloads, several_rewards = ("MNIST", "Sokoban"), ("Connector", "LevelBasedForaging", "SearchAndRescue")
    broken_upstream = ("swimmer",)  # see docs/jax-environments.md
    failures = {}
    for task in every_id(suite):
        try:
            if not task.startswith(downloads + several_rewards + broken_upstream):
                opened(f"{suite}/{task}")
        except Exception as error:
            failures[task] = repr(error)
    assert not failures, "\n".join(f"{task}: {error}" for task, error in failures.items())
