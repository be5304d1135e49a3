"""The public parts, in loops that a user writes."""

import dataclasses
import operator
import subprocess
import sys
from pathlib import Path

import dm_env
import gymnasium
import jax
import numpy as np
import pytest
import toys
from kit import CONTINUOUS, OFFLINE, assert_trees_close, cue_dataset, small, some_of

from troupe.agents import build, dqn
from troupe.environments import EnvironmentSpec
from troupe.replay import Prioritized, SideTable, Uniform, WindowAdder

SAME_STEP = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": "SameStep"}}


def settings_of(agent, **changes):
    of_a_run = ("env", "env_args", "eval_every", "eval_episodes", "loggers")
    return {key: value for key, value in small(agent, **changes).items() if key not in of_a_run}


def parts_for(agent, env=None, factory=None, **changes):
    env = env or toys.Cue(continuous=agent in (*CONTINUOUS, "td3bc"))
    return env, build(factory or agent, env, **settings_of(agent, **changes))


def loop(env, actor, learner, steps, observation=None):
    if observation is None:
        observation, _ = env.reset(seed=0)
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(actor.select_action(observation))
        actor.observe(observation, reward, terminated, truncated)
        if terminated or truncated:
            observation, _ = env.reset()
        while learner and learner.can_step():
            assert np.isfinite(learner.step()["parameter_norm"])
    return observation


def score(policy, env):
    total = 0.0
    for seed in range(5):
        (observation, _), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            observation, reward, _, over, _ = env.step(policy(observation))
            total += reward
    return total / 5


@pytest.mark.parametrize(
    ("agent", "where"),
    some_of(
        [*((agent, "memory") for agent in ("dqn", "r2d2", "td3", "ppo", "pqn", "impala", "vmpo")), ("ppo", "reverb")],
        lambda agent, where: agent == "td3" or where == "reverb",
    ),
)
def test_an_agent_for_each_kind_of_table_learns_in_a_loop_of_ones_own(agent, where):
    env, parts = parts_for(agent, steps=1600)
    with parts.table(where) as table:
        learner = parts.learner(table)
        loop(env, parts.actor(variables=learner, table=table), learner, 1600)
    assert score(parts.policy(learner), env) > 7
    assert learner.dropped_items == 0
    assert learner.params().keys() == parts.agent.groups.keys()


@pytest.mark.parametrize("agent", some_of(OFFLINE, lambda agent: agent == "bc"))
def test_an_offline_learner_steps_until_it_has_made_its_updates(agent):
    cue_dataset(continuous=agent == "td3bc")
    env, parts = parts_for(agent, dataset="cue.npz", steps=200)
    learner = parts.learner(parts.table())
    while learner.can_step():
        learner.step()
    assert learner.steps == 200
    assert score(parts.policy(learner), env) >= (5 if agent == "td3bc" else 8)  # Its actions are continuous.


@pytest.fixture(scope="module")
def counting():
    return parts_for("dqn", toys.Counter(), n_step=2, min_replay_size=1)[1]


def transitions(table):
    """Each distinct (observation, reward, discount, next observation) that the table holds."""
    items = table.sample(2000).items
    columns = (items.observation, items.reward, items.discount, items.next_observation)
    return sorted(set(zip(*(jax.tree.leaves(column)[0].ravel().tolist() for column in columns), strict=True)))


def copying_counter():
    """A vector environment keeps the last observation itself, which `Counter` would overwrite at its reset."""
    return gymnasium.wrappers.TransformObservation(toys.Counter(), np.copy, None)


TIME_LIMIT = [(0, 2, 0.25, 2), (1, 3.5, 0.25, 3), (2, 3, 0.5, 3)]


def test_one_environment_and_a_vector_of_them_give_the_same_items(counting):
    learner = counting.learner(single := counting.table())
    loop(toys.Counter(), counting.actor(learner, single), None, 20)
    envs = gymnasium.vector.SyncVectorEnv([copying_counter] * 3, autoreset_mode="SameStep")
    actor, (observations, _) = counting.actor(learner, batched := counting.table(), num_envs=3), envs.reset()
    for _ in range(20):
        observations, *rest = envs.step(actor.select_action(observations))
        actor.observe(observations, *rest)
    assert transitions(single) == transitions(batched) == TIME_LIMIT
    assert (single.size(), batched.size(), batched.env_steps) == (19, 57, 60)


@pytest.mark.parametrize(("terminates", "bootstrap"), [(False, 0.5), (True, 0.0)])
def test_dm_env_steps_keep_time_limits_and_terminations_apart(terminates, bootstrap, refused):
    env, parts = parts_for("dqn", toys.DmCounter(terminates), n_step=1)
    actor, step = parts.actor(parts.learner(table := parts.table()), table), env.reset()
    for _ in range(3):
        actor.observe(step := env.step(actor.select_action(step)))
    assert transitions(table)[-1] == (2, 1, bootstrap, 3)
    actor.select_action(env.reset().observation)
    with refused("first TimeStep"):
        actor.observe(dm_env.restart({"time": 0.0}))


def test_wrong_calls_say_what_to_do_and_lose_nothing(counting, refused):
    learner = counting.learner(table := counting.table())
    actor = counting.actor(learner, table)
    assert not learner.can_step()
    with refused("17 more items", "can_step"):
        learner.step()
    with refused("Call select_action"):
        actor.observe([1], 1, False, False)
    for observation, words in (([0, 0], "shape (2,)"), ([np.nan], "NaN")):
        with refused("the actor takes one observation", words):
            actor.select_action(observation)
    with refused("the actor got a pair", "pass the first"):
        actor.select_action(([0], {}))
    actor.select_action([0])
    with refused("Call observe"):
        actor.select_action([0])
    for step, words in (
        ((1, False), "terminated, truncated"),
        ((np.nan, False, False), "finite number as reward"),
        ((-1e39, False, False), "finite number as reward"),
        ((1, False, {}), "true or false as truncated"),
    ):
        with refused(words):
            actor.observe([1], *step)
    actor.observe([1], 1, False, False)
    with refused("another observation", "end_episodes"):
        actor.select_action([0])
    actor.end_episodes()
    loop(toys.Counter(), actor, None, 4)
    assert transitions(table) == [(0, 1, 0.5, 1), *TIME_LIMIT]


def test_parts_that_do_not_belong_together_are_refused(counting, refused):
    _, other = parts_for("dqn", toys.Counter(), n_step=1)
    with refused("another agent"):
        other.learner(counting.table())
    with refused("has no address"):
        counting.actor(counting.table().address)
    with refused("'memroy'", "memory"):
        counting.table("memroy")
    with refused("eval_every is a setting of `train`"):
        build("dqn", "CartPole-v1", eval_every=5)
    with refused("SAME_STEP"):
        build("dqn", gymnasium.make_vec("CartPole-v1", 2))
    with refused("Add dataset="):
        build("bc", "CartPole-v1")


def test_an_environment_its_id_and_a_vector_of_it_get_the_preset_and_its_spec_the_defaults():
    made = [gymnasium.make("CartPole-v1"), "CartPole-v1", gymnasium.make_vec("CartPole-v1", 2, **SAME_STEP)]
    parts = [build("dqn", env) for env in made]
    assert [each.config.n_step for each in parts] == [5, 5, 5]
    assert isinstance(parts[0].spec, EnvironmentSpec)
    assert build("dqn", parts[0].spec).config.n_step == 3


def test_a_new_learner_has_its_first_weights_and_actors_follow_changes_to_them(counting, refused):
    learner = counting.learner(counting.table())
    variables, weights = counting.variables(learner), learner.params()["q"]
    assert [np.any(layer["w"]) for layer in weights.values() if "w" in layer] == [True, True]
    assert_trees_close(variables.params()["q"], weights)
    learner.set_params({"q": (doubled := jax.tree.map(lambda leaf: 2 * leaf, weights))})
    variables.update()
    assert_trees_close([variables.params()["q"], learner.params("targets")["q"]], [doubled, doubled])
    with refused("'q'", "layer_norm/offset is [1]"):
        learner.set_params({"q": jax.tree.map(lambda leaf: leaf[:1], weights)})


def test_an_on_policy_learner_drops_what_older_parameters_made():
    env, parts = parts_for("ppo")
    learner = parts.learner(table := parts.table())
    loop(env, parts.actor(learner, table), None, 32)
    learner.step()
    assert (learner.can_step(), learner.dropped_items) == (False, 4)


@pytest.mark.parametrize("agent", ["r2d2", "impala"])
def test_saved_parts_go_on_exactly_as_the_originals_do(agent, refused):
    env, parts = parts_for(agent, toys.Counter(7), core="gru", core_size=4)

    def make():
        learner = parts.learner(table := parts.table())
        return {"table": table, "learner": learner, "actor": parts.actor(learner, table, seed=0)}

    original, copy = make(), make()
    observation = loop(env, original["actor"], original["learner"], 151).copy()
    for name in original:
        original[name].save(f"saved [1]/{name}")
        original[name].save(f"saved [1]/{name}")
        copy[name].restore(f"saved [1]/{name}")
    steps = original["learner"].steps
    for each in (original, copy):
        env.buffer[:] = observation
        loop(env, each["actor"], each["learner"], 100, observation)
    assert copy["learner"].params_sha256() == original["learner"].params_sha256()
    assert copy["learner"].steps > steps > 0
    with refused("holds no learner"):
        copy["learner"].restore("saved [1]/table")
    with refused("Did you mean saved [1]/learner?"):
        copy["learner"].restore("saved [1]")
    Path("saved [1]/learner/mine.txt").touch()
    for folder in ("saved [1]", "saved [1]/table", "saved [1]/learner"):
        with refused("never overwritten"):
            copy["learner"].save(folder)


def test_saves_of_other_settings_and_items_that_would_spoil_a_table_are_refused(counting, refused):
    learner = counting.learner(table := counting.table())
    loop(toys.Counter(), counting.actor(learner, table), None, 10)
    table.save("table"), learner.save("learner")
    _, other = parts_for("dqn", toys.Counter(), n_step=1, activation="tanh")
    with refused("n_step=2", "n_step=1"):
        other.table().restore("table")
    with refused("activation relu, not tanh"):
        other.learner(other.table()).restore("learner")
    sample = table.sample(2)
    for items, words in (
        (sample, "got a Sample"),
        (sample.items._replace(extras=None), "other parts"),
        (sample.items._replace(version=0), "version int32[B]"),
        (sample.items._replace(reward=[0, np.nan]), "finite"),
        (sample.items._replace(reward=[0, 1e39]), "finite"),
        (sample.items._replace(action=[0, 2]), "outside Discrete(2)"),
        (sample.items._replace(action=[0, 0.7]), "int32 cannot"),
    ):
        with refused(words):
            table.insert(items)
    with refused("finite"):
        table.update_priorities(sample.keys, np.array([1, np.nan]))
    assert table.size() == 9


ACTOR = """
import sys, toys
from troupe.agents import build
env, address = toys.Cue(), sys.argv[1]
parts = build("dqn", env, timeout=200, **{settings})
with parts.table(address) as table:
    actor, (observation, _) = parts.actor(variables=address, table=table), env.reset(seed=0)
    while actor.env_steps < 1600 or actor.variables.version <= 0:
        observation, *rest, _ = env.step(actor.select_action(observation))
        actor.observe(observation, *rest)
        if rest[2]:
            observation, _ = env.reset()
print(actor.env_steps)
"""


@pytest.mark.slow
def test_an_actor_in_another_process_reaches_the_table_and_parameters_by_address(refused):
    changes = {"n_step": 1, "prioritized": True, "steps": 1600}
    env, parts = parts_for("dqn", **changes)
    with parts.table("reverb") as table:
        learner, program = parts.learner(table), ACTOR.format(settings=settings_of("dqn", **changes))
        with subprocess.Popen([sys.executable, "-c", program, table.address], stdout=subprocess.PIPE) as actor:
            while learner.can_step(wait=0.5) or actor.poll() is None:
                if learner.can_step():
                    learner.step()
            steps = int(actor.stdout.read())
        assert table.size() == table.env_steps == steps
        assert learner.steps == (steps - 32) // 16 * 8
        assert score(parts.policy(learner), env) == 8
        with refused("another agent"):
            parts_for("dqn", n_step=2)[1].table(table.address)
        table.save("saved")
        table.restore("saved")
        assert (table.size(), learner.can_step()) == (steps, False)


class Rewarded(WindowAdder):
    """Keeps only the transitions that paid, and marks them."""

    def add(self, steps):
        items = super().add(steps)
        return items and jax.tree.map(
            lambda leaf: leaf[items.reward > 0], items._replace(version=np.full_like(items.version, -1))
        )


def with_side_tables(config: dqn.DQNConfig, spec):
    def loss(step, config, networks):
        shares = {name: (step.batch.version == mark).mean() for name, mark in (("rewarded", -1), ("shown", -2))}
        return dataclasses.replace(dqn.double_q_loss(step, config, networks), metrics=shares)

    agent = dqn.make_dqn(config, spec)
    return dataclasses.replace(agent, objectives={"q": dataclasses.replace(agent.objectives["q"], loss=loss)}).extend(
        side_tables={
            "rewarded": SideTable(Prioritized(100, 5, 1), share=0.25, adder=Rewarded),
            "shown": SideTable(Uniform(100, 1, 1), share=0.125),
        }
    )


@pytest.mark.parametrize("where", ["memory", "reverb"])
def test_side_tables_give_their_share_of_each_batch_once_they_are_filled(where):
    shares = operator.itemgetter("rewarded", "shown")
    env, parts = parts_for("dqn", factory=with_side_tables, n_step=1)
    with parts.table(where) as table:
        learner = parts.learner(table)
        loop(env, parts.actor(learner, table), None, 100)
        assert shares(learner.step()) == (0.25, 0)
        items = table.sample(3).items
        table["shown"].insert(items._replace(version=np.full(3, -2, np.int32)))
        table.save("saved")
        table.restore("saved")
        assert shares(learner.step()) == (0.25, 0.125)
        sample = table["rewarded"].sample(500)
        assert set(sample.items.reward) == {1}
        assert len(set(sample.probabilities)) > 1
