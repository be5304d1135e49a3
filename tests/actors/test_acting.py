import contextlib
from types import SimpleNamespace

import jax
import numpy as np
from kit import RAW, assert_trees_close, plan_of

from troupe.actors import VariableClient
from troupe.actors.variables import RemoteVariables
from troupe.agents import Parts, build
from troupe.environments.opening import open_environment
from troupe.learners.layout import flatten_leaves
from troupe.learners.snapshots import Snapshot
from troupe.replay.reverb import messages
from troupe.replay.reverb.client import Client


def actor_of(agent, index=0, **settings):
    """With a function that runs the actor and gives its items, in order."""
    parts = Parts(plan := plan_of(agent, **RAW | {"steps": 10**9} | settings))
    start = jax.jit(
        lambda key: {
            name: flatten_leaves(each.split(plan.agent.groups[name].init(key))) for name, each in plan.layouts.items()
        }
    )
    snapshot = Snapshot(7, jax.device_get(start(jax.random.key(0))))
    variables = VariableClient(SimpleNamespace(snapshot=lambda: snapshot), plan.layouts)
    table, made = parts.table(), []
    table.insert_trusted = lambda items, _: made.append(items)
    environment = open_environment(plan.run, parts.config.num_envs, [0])
    actor = parts.actor(variables, table, num_envs=environment.count, index=index, automatic=False)

    def run(steps, run_steps=0):
        actor.roll_out(environment, steps, run_steps)
        actor.flush()
        return made.pop()

    return plan, variables.params(), run


def test_unrolling_a_stored_sequence_from_its_stored_state_gives_what_the_actor_gave():
    plan, params, run = actor_of(
        "impala", env="CartPole-v1", core="gru", core_size=4, sequence_length=6, sequence_period=4
    )
    items = run(60)
    outputs = jax.jit(plan.agent.networks.unroll)(params["network"], items)
    assert items.first[:, 1:].any()
    assert set(items.version) == {7}
    assert_trees_close(outputs.policy.log_prob(items.action), items.extras["log_prob"])
    carried = ~items.first[4:, 0]  # four environments, so row i + 4 starts four steps after row i
    assert_trees_close(outputs.states["value"][:-4, 3][carried], items.state["value"][4:][carried])
    assert not items.state["value"][items.first[:, 0]].any()


def random_share(plan, params, items):
    greedy = plan.agent.networks.q(params["q"], items.observation).argmax(axis=-1)
    return 2 * np.mean(items.action != greedy)


def test_epsilon_falls_on_its_schedule():
    plan, params, run = actor_of("dqn", num_envs=50, n_step=1, epsilon_end=0.2, exploration_fraction=0.5)
    shares = [random_share(plan, params, run(60, start)) for start in (0, 25 * 10**7, 9 * 10**8)]
    np.testing.assert_allclose(shares, [1, 0.6, 0.2], atol=0.06)


def test_each_r2d2_actor_has_its_own_epsilon():
    shares = []
    for index in (0, 1):
        plan, params, run = actor_of("r2d2", index, actors=2, num_envs=1, core="none", epsilon=0.5, epsilon_spread=2)
        items = run(2000)
        greedy = plan.agent.networks.q(params["q"], items.observation, items.first, ())[0].argmax(axis=-1)
        shares.append(2 * np.mean(items.action != greedy))
    np.testing.assert_allclose(shares, [0.5, 0.125], atol=0.06)


def test_ou_noise_is_correlated_and_starts_afresh_with_each_episode():
    plan, params, run = actor_of(
        "ddpg", exploration="ou", ou_damping=0.2, exploration_noise=0.02, random_steps=0, num_envs=500
    )
    items = run(9)
    noise = (items.action - plan.agent.networks.policy(params["policy"], items.observation)).reshape(9, 500)
    np.testing.assert_allclose([np.polyfit(noise[time], noise[time + 1], 1)[0] for time in (6, 7)], [0.8, 0], atol=0.1)


def test_a_remote_actor_stores_no_step_whose_next_observation_is_unknown_wherever_its_rollouts_end():
    settings = {"env_args": {"limit": 4, "spread": 1}, "n_step": 2, "discount": 0.5, "hidden_sizes": [4]}
    parts = build("dqn", "simulators:WheelAsAVectorEnv", **settings, min_replay_size=1)
    actor = parts.actor(parts.learner(table := parts.table()), table, num_envs=3, automatic=False)
    with contextlib.closing(open_environment(parts.plan.run, 3, [0])) as environment:
        for steps in (1, 2, 3, 5, 7):
            actor.roll_out(environment, steps, actor.env_steps)
    actor.flush()
    items = table.sample(1000).items
    place, spanned = items.observation.argmax(axis=-1), np.where(items.discount == 0.5, 1, 2)
    assert set(items.discount) == {0.25, 0.5} and table.env_steps == 3 * 18
    np.testing.assert_array_equal(items.next_observation.argmax(axis=-1), (place + spanned) % 3)
    np.testing.assert_array_equal(items.reward, place + 1 + 0.5 * (spanned - 1) * ((place + 1) % 3 + 1))


def test_unchanged_parameters_are_not_downloaded_again(server, tmp_path):
    client = Client(server.serve(messages.MESSAGE_TABLES, tmp_path / "root"), 60)
    source, vector = RemoteVariables(client, messages.PARAMETERS), np.arange(2e6, dtype=np.float32)
    assert source.snapshot() is None
    for version in (1, 2):
        client.put(messages.PARAMETERS, Snapshot(version, {"w": version * vector}).to_bytes())
        np.testing.assert_array_equal(source.snapshot().vectors["w"], version * vector)
        assert source.snapshot() is source.snapshot()
    assert client.tables()[messages.PARAMETERS].limiter.samples.completed == 2
    client.close()
