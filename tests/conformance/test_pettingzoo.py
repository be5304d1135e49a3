"""Every game that PettingZoo and mpe2 register gives the same steps through Troupe as through its documented loop."""

import contextlib
import importlib.util

import jax
import mpe2  # noqa: F401  (it registers its games)
import numpy as np
import pettingzoo
import pytest
from kit import ROOT, some_of

from troupe.configs.run import RunConfig
from troupe.environments.opening import open_environment, probe_spec
from troupe.environments.specs.game import Status
from troupe.environments.specs.spaces import MASK, map_spaces

ATARI = [task for task in pettingzoo.aec_registry if task.startswith("atari/")]  # their ROMs are a download
TASKS = [task for task in pettingzoo.aec_registry if task not in ATARI]
FORMS = [
    *((task, "aec") for task in TASKS),
    *((task, "parallel") for task in TASKS if task in pettingzoo.parallel_registry),
]
ONE_OF_EACH_FAMILY = [
    ("butterfly/knights_archers_zombies-v11", "parallel"),
    ("classic/leduc_holdem-v4", "aec"),
    ("sisl/multiwalker-v10", "parallel"),
    ("mpe/simple_tag-v4", "parallel"),
]
EPISODES = 2


def open_in_troupe(task, form):
    is_default = form == "parallel" or task not in pettingzoo.parallel_registry
    source = {"env": f"pettingzoo/{task}"} if is_default else {"env": "games:aec_form", "env_args": {"task": task}}
    return contextlib.closing(open_environment(RunConfig(agent="ppo", central_value=True, **source), 1, [0]))


class Comparison:
    """Steps Troupe's environment beside the library's, and holds what Troupe last gave."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs, self.agents = ours, theirs, list(theirs.possible_agents)
        self.observation, self.result = ours.observation, None
        self.seed = int(ours.state()["seeds"][0])
        self.paid = dict.fromkeys(self.agents, 0.0)  # since it was last compared
        for place, agent in enumerate(self.agents):
            theirs.action_space(agent).seed(self.seed + place)

    def having(self, status):
        return {agent for agent, each in zip(self.agents, self.observation["status"][0], strict=True) if each == status}

    def check_observation(self, agent, seen, info):
        found = jax.tree.map(lambda part: part[0], self.observation["agents"][agent])
        expected = {"observation": seen, MASK: info[MASK]} if MASK in info and not isinstance(seen, dict) else seen
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(one, np.asarray(other, one.dtype))

    def check_state(self):
        """A game that declares a space for its state has one, and a central value reads it."""
        assert ("world_state" in self.observation) >= hasattr(self.theirs, "state_space")
        if "world_state" in self.observation:
            found = self.observation["world_state"][0]
            np.testing.assert_array_equal(found, np.asarray(self.theirs.state(), found.dtype))

    def check_reward(self, agent, reward):
        assert self.paid[agent] == pytest.approx(reward, rel=1e-5, abs=1e-5)
        self.paid[agent] = 0.0

    def draw_action(self, agent, seen, info):
        mask = seen.get(MASK) if isinstance(seen, dict) else info.get(MASK)
        return self.theirs.action_space(agent).sample(None if mask is None else np.asarray(mask, np.int8))

    def step(self, actions):
        """Step Troupe, and return the actions as its environment got them, since scaling them may round."""
        spaces, joint = self.ours.spec.action, self.ours.spec.blank_action(1)
        for agent, action in actions.items():
            joint[agent] = spaces[agent].from_raw_action(np.asarray(action)[None], np)
        self.result = self.ours.step(joint)
        self.observation = self.result.observation
        for agent, reward in zip(self.agents, self.observation["rewards"][0], strict=True):
            self.paid[agent] += float(reward)
        raw = map_spaces(lambda space, part: space.to_raw_action(part)[0], spaces, joint)
        for agent, action in actions.items():
            np.testing.assert_allclose(raw[agent], action, atol=1e-6)
        return {agent: raw[agent] for agent in actions}

    def check_ending(self, is_time_limit):
        assert self.result.last()[0] and self.result.discount[0] == is_time_limit
        assert not any(self.paid.values())


def compare_parallel(game):
    env = game.theirs
    observations, infos = env.reset(seed=game.seed)
    for agent, seen in observations.items():
        game.check_observation(agent, seen, infos[agent])
    while env.agents:
        assert game.having(Status.ACTS) == set(env.agents) and not (game.result and game.result.last()[0])
        game.check_state()
        actions = game.step({agent: game.draw_action(agent, observations[agent], infos[agent]) for agent in env.agents})
        observations, rewards, terminations, truncations, infos = env.step(actions)
        for agent in actions:
            game.check_observation(agent, observations[agent], infos[agent])
            game.check_reward(agent, rewards[agent])
        assert game.having(Status.TERMINATED) == {agent for agent in actions if terminations[agent]}
        truncated = {agent for agent in actions if truncations[agent] and not terminations[agent]}
        assert game.having(Status.TRUNCATED) == truncated
    game.check_ending(bool(truncated))


def compare_turns(game):
    env, is_time_limit = game.theirs, False
    env.reset(seed=game.seed)
    for agent in env.agent_iter():
        seen, reward, terminated, truncated, info = env.last()
        status = Status.TERMINATED if terminated else Status.TRUNCATED if truncated else Status.ACTS
        assert agent in game.having(status)
        game.check_reward(agent, reward)
        if not terminated:  # nothing is learned from the observation of an agent that is terminated
            game.check_observation(agent, seen, info)
        if status == Status.ACTS:
            assert game.having(status) == {agent} and not (game.result and game.result.last()[0])
            game.check_state()
            env.step(game.step({agent: game.draw_action(agent, seen, info)})[agent])
        else:
            env.step(None)
        is_time_limit = status == Status.TRUNCATED or (terminated and is_time_limit)
    game.check_ending(is_time_limit)


@pytest.mark.parametrize(("task", "form"), some_of(FORMS, lambda *case: case in ONE_OF_EACH_FAMILY))
def test_troupe_plays_a_game_as_its_documented_loop_does(task, form):
    with open_in_troupe(task, form) as ours, contextlib.closing(pettingzoo.make(form, task)) as theirs:
        for _ in range(EPISODES):
            (compare_turns if form == "aec" else compare_parallel)(Comparison(ours, theirs))


def test_no_id_is_refused_and_the_manual_counts_them():
    for task in TASKS:
        assert probe_spec(RunConfig(agent="ppo", env=f"pettingzoo/{task}")).game
    manual = " ".join((ROOT / "docs/reference/games.md").read_text().split())
    assert f"register {len(TASKS)} games that need no download, and Troupe refuses none of them" in manual
    assert f"The {len(ATARI)} games under `pettingzoo/atari/`" in manual


@pytest.mark.skipif(bool(importlib.util.find_spec("multi_agent_ale_py")), reason="the Atari games are installed")
def test_an_atari_game_without_its_emulator_is_refused_by_name(refused):
    for task in ATARI:
        with refused(f"pettingzoo/{task} needs a package", "pettingzoo[atari]"):
            probe_spec(RunConfig(agent="ppo", env=f"pettingzoo/{task}"))
