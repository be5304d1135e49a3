"""gymnax, Pgx, Jumanji, Brax, Craftax, Navix and XLand-MiniGrid."""

import jax
import numpy as np
import pytest
from kit import rows_of, train_small
from pure_libraries import search_and_rescue

from troupe.configs.run import RunConfig
from troupe.environments.pure.batch import PureBatch
from troupe.environments.pure.opening import open_pure


def opened(name, /, **arguments):
    return open_pure(RunConfig(env=name, env_args=arguments))


def first_allowed(observation):
    return observation["action_mask"][0].argmax()


def first_episode(env, choose, most=60):
    """The observations acted on, and the results, of one environment up to its first end."""
    batch = PureBatch(env, 1, restarts=False)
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
        ("pure_libraries:old_gymnax", {}, lambda _: 1),
        ("pure_libraries:snake", {"max_episode_steps": 3}, first_allowed),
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
        pytest.param("brax/inverted_pendulum", {"backend": "spring"}, lambda _: 1, marks=pytest.mark.slow),
    ],
)
def test_a_termination_has_no_discount(name, arguments, choose):
    *going_on, last = (result.discount[0] for _, result in first_episode(opened(name, **arguments), choose))
    assert (set(going_on) | {1}, last) == ({1}, 0)


def test_a_snake_that_dies_at_its_time_limit_has_terminated():
    length = len(first_episode(opened("jumanji/Snake-v1"), lambda _: 0))
    assert first_episode(opened("jumanji/Snake-v1", max_episode_steps=length), lambda _: 0)[-1][1].discount[0] == 0


def test_a_gymnax_environment_of_the_old_kind_that_ends_at_its_time_limit_has_terminated():
    steps = first_episode(opened("pure_libraries:old_gymnax", ends_at=3), lambda _: 0)
    assert [result.discount[0] for _, result in steps] == [1, 1, 0]


@pytest.mark.parametrize("five_values", [False, True])
def test_a_gymnax_wrapper_changes_the_last_observation_as_it_does_the_others(five_values):
    steps = first_episode(opened("pure_libraries:doubled", five_values=five_values), lambda _: 0)
    assert [(result.observation[0, 0], result.discount[0]) for _, result in steps] == [(2, 1), (4, 1), (6, 1)]


def test_jumanjis_rewards_stay_its_own_where_they_depend_on_the_time_limit():
    own, key = search_and_rescue(), jax.random.key(0)
    env, action = opened("pure_libraries:search_and_rescue"), np.zeros((2, 2), np.float32)

    @jax.jit
    def rewards():
        theirs = jax.lax.scan(lambda state, _: own.step(state, action), own.reset(key)[0], length=4)[1]
        ours = jax.lax.scan(lambda state, _: env.step_raw(key, state, action)[:2], env.reset(key)[0], length=4)[1]
        return theirs.reward, ours

    expected, steps = rewards()
    assert expected[1:].sum() > 0
    np.testing.assert_allclose(steps.reward, expected)
    assert (steps.truncated.tolist(), steps.terminated.any()) == ([False, False, False, True], False)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("pure_envs:brax_created", {}), ("brax.envs:create", {"env_name": "fast", "episode_length": 3})],
)
def test_max_episode_steps_raises_the_limit_of_a_brax_factory(name, arguments):
    steps = first_episode(opened(name, **arguments, max_episode_steps=5), lambda _: 1)
    assert [result.discount[0] for _, result in steps] == [1] * 5


def test_braxs_swimmer_can_be_traced():
    assert opened("brax/swimmer").spec.action_size == 2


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
        ("pgx/2049", {}, ["pgx/2048"]),
        ("jumanji/Snake", {}, ["jumanji/Snake-v1"]),
        ("jumanji/Snake-v1", {"num_row": 4}, ["num_rows"]),
        ("brax/hoper", {}, ["brax/hopper"]),
        ("brax/inverted_pendulum", {"backend": "rubber"}, ["backend", "positional"]),
        ("jumanji/MMST-v0", {"max_episode_steps": -1}, ["sized by its time limit"]),
        ("pure_libraries:own_five_values", {}, ["five values", "step_env"]),
        ("gymnax:make", {"env_id": "Cartpole"}, ["env_args do not fit gymnax:make", "Cartpole"]),
    ],
)
def test_what_cannot_be_made_is_refused_by_name(name, arguments, words, refused):
    with refused(*words):
        opened(name, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("pgx/2048", {}, marks=pytest.mark.slow),
        ("jumanji/Knapsack-v1", {}),
        pytest.param("jumanji/Maze-v0", {}, marks=pytest.mark.slow),  # nested
        pytest.param("brax/inverted_pendulum", {"backend": "spring"}, marks=pytest.mark.slow),
        pytest.param("brax/fast", {}, marks=pytest.mark.slow),
    ],
)
def test_a_task_of_each_suite_trains(name, arguments):
    result = train_small("ppo", env=name, env_args=arguments | {"max_episode_steps": 20})
    assert result.learner_steps == 64 and np.isfinite(result.eval_return)


NAVIX = ("navix", "navix:make", {"name": "Navix-Empty-5x5-v0"})
XMINIGRID = ("xminigrid", "xminigrid:make", {"id": "MiniGrid-Empty-5x5"})
CRAFTAX = (
    "craftax",
    "craftax.craftax_env:make_craftax_env_from_name",
    {"name": "Craftax-Classic-Symbolic-v1", "auto_reset": True},
)


@pytest.mark.slow
@pytest.mark.parametrize(("package", "name", "arguments"), [NAVIX, XMINIGRID, CRAFTAX])
def test_other_libraries_train_as_they_come(package, name, arguments):
    pytest.importorskip(package)
    result = train_small("ppo", env=name, env_args=arguments | {"max_episode_steps": 3}, steps=32, log_every=99)
    assert (result.learner_steps, rows_of(result)[-1]["episode_length"]) == (8, 3)


@pytest.mark.parametrize(("package", "name", "arguments"), [NAVIX, XMINIGRID])
def test_a_gridworlds_goal_is_a_termination_and_its_time_limit_is_not(package, name, arguments):
    pytest.importorskip(package)
    env = opened(name, **arguments, max_episode_steps=5)
    forward, right = {"navix": (2, 1), "xminigrid": (0, 1)}[package]
    path = iter([forward, forward, right, forward, forward])
    _, arrived = first_episode(env, lambda _: next(path))[-1]
    assert (arrived.discount[0], arrived.tally.length[0]) == (0, 5) and arrived.reward[0] > 0
    assert [result.discount[0] for _, result in first_episode(env, lambda _: right)] == [1] * 5


@pytest.mark.slow
def test_craftaxs_time_limit_keeps_the_discount():
    pytest.importorskip("craftax")
    steps = first_episode(opened(CRAFTAX[1], **CRAFTAX[2], max_episode_steps=3), lambda _: 0)
    assert [result.discount[0] for _, result in steps] == [1, 1, 1]


@pytest.mark.slow
def test_xland_needs_a_ruleset_and_draws_one_of_several_for_each_episode(refused):
    pytest.importorskip("xminigrid")
    with refused("no goal", "params.replace(ruleset="):
        opened("xminigrid:make", id="XLand-MiniGrid-R1-9x9")
    for count in (1, 3):
        start = jax.jit(PureBatch(opened("pure_libraries:xland", rulesets=count), 30).reset)(jax.random.key(0))
        assert len(np.unique(start.observation["goal_encoding"], axis=0)) == count
