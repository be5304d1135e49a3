"""What the adapters know of particular tasks, and what they ask of tasks that they do not know."""

import ast
import dataclasses
import inspect
import operator
import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kit import train_small

from troupe.configs import RunConfig
from troupe.environments import PureStep
from troupe.environments.pure.opening import open_pure
from troupe.environments.pure.suites.brax_suite import PlaygroundEnvironment
from troupe.environments.specs.game import AGENTS, REWARDS
from troupe.runtime.references import refer_to


def opened(env, /, **arguments):
    return open_pure(RunConfig(env=env if isinstance(env, str) else refer_to(env), env_args=arguments))


def played(env, actions):
    """The steps that these actions give, from one reset."""
    state, step, steps = jax.jit(env.reset)(jax.random.key(0))[0], jax.jit(env.step), []
    for time, action in enumerate(actions):
        state, result, _ = step(jax.random.key(time + 1), state, action)
        steps.append(jax.device_get(result))
    return steps


def test_the_private_names_that_the_adapters_read_are_still_there():
    import brax.envs
    import jumanji
    import mujoco_playground
    import pgx

    needed = {
        "_envs": brax.envs,
        "registration._REGISTRY": jumanji,
        "_specs": jumanji.specs.Spec(dict),
        "_observe": pgx.Env,
        "_src.mjx_env.MENAGERIE_PATH": mujoco_playground,
        "_config": counter_in_playground(1),
    }
    for name, owner in needed.items():
        operator.attrgetter(name)(owner)
    assert "._mjx_model" in inspect.getsource(mujoco_playground.wrapper)


def countdown(time_limit_attribute="undeclared"):
    """A JaxMARL task of the user's, which is done after `horizon` steps or when its agent chooses 1."""
    from jaxmarl.environments import MultiAgentEnv, spaces

    class Countdown(MultiAgentEnv):
        def __init__(self):
            super().__init__(1)
            self.horizon, self.action_spaces = 2, {"agent_0": spaces.Discrete(3)}
            if time_limit_attribute != "undeclared":
                self.time_limit_attribute = time_limit_attribute

        def reset(self, key):
            return {"agent_0": jnp.zeros(1)}, jnp.int32(0)

        def step_env(self, key, time, actions):
            done = (time + 1 >= self.horizon) | (actions["agent_0"] == 1)
            return {"agent_0": jnp.zeros(1)}, time + 1, {"agent_0": 0.0}, {"__all__": done}, {}

        def get_avail_actions(self, time):
            return {"agent_0": jnp.array([1, 1, 0])}

    return Countdown()


def test_an_unknown_jaxmarl_task_must_declare_its_time_limit(refused):
    with refused("time_limit_attribute", "'max_steps'"):
        opened(countdown)
    with refused("time_limit_attribute is 'max_steps'", "no such attribute"):
        opened(countdown, time_limit_attribute="max_steps")


@pytest.mark.parametrize(
    ("arguments", "choices", "terminated"),
    [
        ({"time_limit_attribute": "horizon"}, [0, 0], False),
        ({"time_limit_attribute": "horizon"}, [0, 1], True),
        ({"time_limit_attribute": "horizon", "max_episode_steps": 4}, [0, 0, 0, 0], False),
        ({"time_limit_attribute": None}, [0, 0], True),
    ],
)
def test_a_declared_jaxmarl_task_ends_as_it_declares_and_keeps_its_masks(arguments, choices, terminated):
    steps = played(opened(countdown, **arguments), [{"agent_0": np.int32(each)} for each in choices])
    assert [bool(step.terminated | step.truncated) for step in steps] == [False] * (len(choices) - 1) + [True]
    assert steps[-1].terminated == terminated
    assert steps[0].observation[AGENTS]["agent_0"]["action_mask"].tolist() == [1, 1, 0]


def test_an_ending_that_a_subclass_adds_to_a_jaxmarl_task_is_no_time_limit():
    from jaxmarl.environments import SimpleMPE

    class Short(SimpleMPE):
        def step_env(self, key, state, actions):
            seen, state, rewards, dones, info = super().step_env(key, state, actions)
            return seen, state, rewards, {"__all__": dones["__all__"] | (actions["agent_0"] == 1)}, info

    steps = played(opened(lambda: Short(), max_episode_steps=9), [{"agent_0": np.int32(each)} for each in (0, 1)])
    assert [bool(step.terminated) for step in steps] == [False, True]


def test_discrete_jaxnav_has_its_fifteen_actions():
    assert opened("jaxmarl/jaxnav", act_type="Discrete").spec.action["agent_0"].categories == 15


def test_overcookeds_shaped_rewards_are_added_with_their_weight():
    env, random = opened("jaxmarl/overcooked", shaped_reward_weight=0.5), np.random.default_rng(0)
    steps = played(env, [dict(zip(env.spec.action, row, strict=True)) for row in random.integers(6, size=(399, 2))])
    shaped = np.array([list(step.info["shaped_reward"].values()) for step in steps])
    for_soup = np.array([step.observation[REWARDS] for step in steps]) - 0.5 * shaped
    assert shaped.any() and set(for_soup.ravel()) <= {0, 20}


def test_a_weight_for_shaped_rewards_is_refused_where_there_are_none(refused):
    with refused("no shaped rewards"):
        opened("jaxmarl/switch_riddle", shaped_reward_weight=1)
    with refused("must be a number"):
        opened("jaxmarl/switch_riddle", shaped_reward_weight="all")


@pytest.mark.slow
def test_importing_jaxmarl_prints_nothing():
    code = "from troupe.environments.pure.suites.jaxmarl_suite import *; make_jaxmarl('jaxmarl/switch_riddle', {})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=300).stdout == b""


def pair_in_jumanji(**declared):
    """A Jumanji task of the user's for two agents. Only one of its parts with two rows has a row for each."""
    from jumanji import Environment, specs, types

    class Pair(Environment):
        parts = {key: specs.Array((2, 3), float) for key in ("views", "goals")}
        observation_spec = specs.Spec(dict, "Observation", **parts)
        action_spec, reward_spec = specs.MultiDiscreteArray(jnp.array([2, 2])), specs.Array((2,), float)

        def reset(self, key):
            return key, types.restart(dict.fromkeys(self.parts, jnp.zeros((2, 3))), shape=2)

        def step(self, state, action):
            return state, types.transition(jnp.zeros(2), self.reset(state)[1].observation, shape=2)

    vars(env := Pair()).update(declared)
    return env


def test_an_unknown_jumanji_game_must_declare_the_parts_that_have_a_row_for_each_agent(refused):
    with refused("per_agent_observations", "views"):
        opened(pair_in_jumanji)
    spaces = opened(pair_in_jumanji, per_agent_observations=["views"]).spec.observation[AGENTS]["agent_1"]
    assert (spaces["views"].shape, spaces["goals"].shape) == ((3,), (2, 3))


class Dice:
    """It keeps a key in its state, and observes what it draws from that."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return {"keys": jax.random.split(key, 2)}, jnp.zeros(1)

    def step(self, key, state, action):
        keys = jax.random.split(state["keys"][0], 2)
        return {"keys": keys}, PureStep(jax.random.uniform(keys[1], (1,)), 0.0, False, False)


@pytest.mark.parametrize("env", ["jumanji/Game2048-v1", Dice])
def test_a_search_cannot_see_what_the_key_in_a_state_will_draw(env):
    traced = open_pure(RunConfig(env=env if isinstance(env, str) else refer_to(env), agent="alphazero", planning=True))
    game = traced.joint_game
    state, _ = jax.jit(game.reset)(jax.random.key(0))

    @jax.jit
    @jax.vmap
    def seen_after(key):
        return game.planning_step(key, state.own, {"player": np.int32(0)})[1].observation[AGENTS]

    seen = jax.tree.leaves(seen_after(jax.random.split(jax.random.key(1), 20)))
    assert len(np.unique(np.hstack([part.reshape(20, -1) for part in seen]), axis=0)) > 5


@pytest.mark.parametrize(
    "name",
    [
        *("pgx/kuhn_poker", "pgx/leduc_holdem", "pgx/sparrow_mahjong", "jaxmarl/hanabi", "jumanji/Minesweeper-v0"),
        *("jumanji/RobotWarehouse-v0", "gymnax/BernoulliBandit-misc", "gymnax/GaussianBandit-misc"),
        *("gymnax/MemoryChain-bsuite", "gymnax/MetaMaze-misc", "gymnax/PointRobot-misc"),
    ],
)
def test_a_search_is_refused_where_the_state_holds_what_the_player_cannot_see(name, refused):
    with refused(name, "hides", "would cheat", "ppo"):
        open_pure(RunConfig(env=name, agent="alphazero", planning=True))


def cartpole_with(**changes):
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(**changes)


@pytest.mark.parametrize("way", ["env_args", "factory", "randomize", "randomize all"])
@pytest.mark.parametrize(
    ("changes", "derived"),
    [
        ({"masscart": 3.0}, {"total_mass": 3.1}),
        ({"masspole": 0.5, "length": 2.0}, {"total_mass": 1.5, "polemass_length": 1.0}),
        ({"masscart": 3.0, "total_mass": 7.0}, {}),
    ],
)
def test_cartpoles_derived_parameters_follow_their_sources_unless_they_are_set(way, changes, derived):
    def randomizer(key, params):
        return (params if way == "randomize all" else {}) | changes

    if way.startswith("randomize"):
        ours = open_pure(RunConfig(env="gymnax/CartPole-v1", randomize=refer_to(randomizer)))
    else:
        ours = opened(cartpole_with if way == "factory" else "gymnax/CartPole-v1", **changes)
    state, before, _ = ours.reset(key := jax.random.key(0))
    env, params = cartpole_with(**changes, **derived)
    names = ("x", "x_dot", "theta", "theta_dot")
    theirs = env.reset_env(key, params)[1].replace(**dict(zip(names, before, strict=True)))
    expected = env.step_env(key, theirs, 1, params)[0]
    np.testing.assert_allclose(ours.step(key, state, np.int32(1))[1].observation, expected, rtol=1e-5)


def unread_parameters():
    """Each id and parameter of gymnax that its task's source never reads."""
    import gymnax

    for task in (each for each in gymnax.registered_envs if each != "MNISTBandit-bsuite"):  # which downloads
        env, params = gymnax.make(task)
        source = ast.parse(inspect.getsource(inspect.getmodule(type(env))))
        attributes = (node for node in ast.walk(source) if isinstance(node, ast.Attribute))
        read = {node.attr for node in attributes if ast.unparse(node.value).endswith("params")}
        yield from ((task, each.name) for each in dataclasses.fields(params) if each.name not in read)


def test_a_gymnax_parameter_that_nothing_reads_cannot_be_changed(refused):
    unread = {each for each in unread_parameters() if each[1] not in ("max_steps_in_episode", "masscart")}
    assert ("Acrobot-v1", "link_length_2") in unread
    for task, parameter in unread:
        with refused(f"never uses {parameter}"):
            opened(f"gymnax/{task}", **{parameter: 7})
    longer = refer_to(lambda key, params: {"link_length_2": 2.0})
    with refused("no parameter 'link_length_2'"):
        open_pure(RunConfig(env="gymnax/Acrobot-v1", randomize=longer))


def counter_in_playground(repeat):
    """A Playground task that observes how often it has been stepped, and the episode length in its config."""
    from ml_collections import ConfigDict
    from mujoco_playground import MjxEnv, State

    class Counter(MjxEnv):
        action_size, xml_path, mj_model, mjx_model = 1, None, None, None

        def reset(self, rng):
            return State(None, jnp.zeros(2), jnp.float32(0), jnp.float32(0), {}, {})

        def step(self, state, action):
            return state.replace(obs=jnp.array([state.obs[0] + 1, self._config.episode_length]), reward=jnp.float32(1))

    return Counter(ConfigDict({"ctrl_dt": 0.25, "sim_dt": 0.25, "episode_length": 8, "action_repeat": repeat}))


@pytest.mark.parametrize(("arguments", "repeat"), [({}, 4), ({"action_repeat": 2}, 2), ({"action_repeat": 1}, 1)])
def test_playgrounds_action_repeat_holds_unless_env_args_replace_it(arguments, repeat):
    env = opened(counter_in_playground, repeat=4, **arguments)
    steps = played(env, np.zeros((8 // repeat, 1), np.float32))
    assert [(step.reward, step.truncated) for step in steps[-2:]] == [(repeat, False), (repeat, True)]
    assert steps[0].observation[0] == repeat


def test_a_playground_task_that_reads_its_episode_length_gets_the_new_limit():
    [step] = played(opened(counter_in_playground, repeat=1, max_episode_steps=20), np.zeros((1, 1), np.float32))
    assert step.observation[1] == 20


def test_a_run_records_its_tasks_action_repeat_and_is_not_played_at_another_in_silence(refused):
    spec, run = opened(counter_in_playground, repeat=1).spec, RunConfig(env=refer_to(counter_in_playground))
    assert (spec.task_repeat, opened(counter_in_playground, repeat=4).spec.task_repeat) == (1, 4)
    with refused("action_repeat of 4", "--env-args action_repeat=1"):
        open_pure(dataclasses.replace(run, env_args={"repeat": 4}), spec)
    assert open_pure(dataclasses.replace(run, env_args={"repeat": 4, "action_repeat": 1}), spec).spec is spec


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "settings"), [("ppo", {"central_value": True}), ("dqn", {})])
def test_hanabi_trains_in_turns(agent, settings):
    result = train_small(agent, env="jaxmarl/hanabi", env_args={"num_colors": 2, "hand_size": 2}, **settings)
    assert result.learner_steps and not result.skipped_updates and np.isfinite(result.eval_return)


def test_a_playground_task_is_filmed_at_its_control_rate():
    assert PlaygroundEnvironment(counter_in_playground(1), None, "counter").metadata == {"render_fps": 4}
