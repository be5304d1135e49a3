"""The actor whose episodes come and go."""

import gymnasium
import jax
import numpy as np
import pytest
import toys
from kit import RAW, small, some_of

from troupe.agents import build


def parts_of(agent, env, **changes):
    settings = {
        key: value for key, value in small(agent, **changes).items() if not key.startswith(("eval", "log", "env"))
    }
    return build(agent, env, **settings)


class Numbered(gymnasium.Env):
    """Observes its episode's number and its step's. Episode n lasts n % 5 + 1 steps, and the odd ones terminate."""

    observation_space, action_space = toys.box(2, low=0, high=999), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=0, options=None):
        self.now = np.array([seed or 0, 0], np.float32)
        return self.now, {}

    def step(self, action):
        number, time = self.now = self.now + np.array([0, 1], np.float32)
        is_over = bool(time > number % 5)
        return self.now, 1.0, is_over and number % 2 == 1, is_over and number % 2 == 0, {}


def serve(actor, make, turns, clients=None, learner=None, seed=0):
    """At each turn one of seven clients, drawn by chance, asks for an action or reports what came of it."""
    draw, clients = np.random.default_rng(seed), {} if clients is None else clients
    for _ in range(turns):
        if (place := draw.integers(7)) not in clients:
            number = clients["begun"] = clients.get("begun", -1) + 1
            clients[place] = number, (env := make()), env.reset(seed=number)[0], None
        number, env, observation, action = clients[place]
        if action is None:
            clients[place] = number, env, observation, actor.select_action(f"client {number}", observation)
        else:
            observation, *rest = env.step(action)
            actor.observe(f"client {number}", observation, *rest)
            clients[place] = number, env, observation, None
            if rest[1] or rest[2]:
                del clients[place]
        while learner and learner.can_step():
            learner.step()
    return clients


@pytest.mark.parametrize(
    ("agent", "settings"),
    some_of(
        [("r2d2", {}), ("ppo", {"core": "gru", "core_size": 8, "sequence_length": 3})], lambda agent, _: agent == "r2d2"
    ),
)
def test_a_recurrent_agent_learns_from_clients_that_take_any_turns(agent, settings):
    parts = parts_of(agent, toys.Recall(), steps=4000, discount=0.9, **settings)
    learner = parts.learner(table := parts.table())
    serve(parts.serving_actor(learner, table), toys.Recall, 8000, learner=learner)
    policy, env, earned = parts.policy(learner), toys.Recall(), 0
    for seed in range(20):
        policy.reset()
        observation, _ = env.reset(seed=seed)
        for _ in range(3):
            observation, reward, *_ = env.step(policy(observation))
            earned += reward
    assert earned == 20


def test_each_step_reaches_replay_once_and_a_client_that_leaves_is_bootstrapped():
    parts = parts_of("dqn", Numbered(), n_step=1)
    actor = parts.serving_actor(parts.learner(table := parts.table()), table)
    serve(actor, Numbered, 600)
    for episode in actor.episodes:
        actor.end_episode(episode)
    items = table.packer.unpack(table._read(np.arange(table.size())))
    assert len(np.unique(items.observation, axis=0)) == items.size == actor.env_steps > 280 and not actor.episodes
    np.testing.assert_array_equal(items.next_observation, items.observation + np.array([0, 1]))
    number, time = items.next_observation.T
    np.testing.assert_array_equal(items.discount == 0, (time > number % 5) & (number % 2 == 1))


def test_a_stored_sequence_unrolls_to_what_its_clients_were_served():
    parts = parts_of("impala", Numbered(), **RAW, core="lstm", core_size=4, sequence_length=4)
    actor = parts.serving_actor(learner := parts.learner(table := parts.table()), table)
    clients = serve(actor, Numbered, 150)
    actor.end_episode(f"client {clients.pop(next(place for place in range(7) if place in clients))[0]}")
    serve(actor, Numbered, 300, clients, seed=1)
    batch = table.sample(table.size()).items
    policy = parts.agent.networks.unroll(learner.params()["network"], batch).policy
    np.testing.assert_allclose(policy.log_prob(batch.action), batch.extras["log_prob"], atol=1e-5)
    np.testing.assert_array_equal(batch.first, batch.observation[..., 1] == 0)
    assert batch.size > 40 and np.abs(jax.tree.leaves(batch.state)[0]).max() > 0.1


def test_a_restored_actor_goes_on_with_its_open_episodes():
    parts = parts_of("impala", Numbered(), core="lstm", core_size=4, sequence_length=2)
    learner, tables = parts.learner(parts.table()), [parts.table(), parts.table()]
    actors = [parts.serving_actor(learner, table, seed=0) for table in tables]
    observations = {episode: np.array([9, 0], np.float32) for episode in ("a", 2)}

    def step(actor, episode, time):
        actor.select_action(episode, observations[episode] + np.array([0, time], np.float32))
        actor.observe(episode, observations[episode] + np.array([0, time + 1], np.float32), 1.0, False, False)

    step(actors[0], "a", 0), step(actors[0], np.int64(2), 0)
    actors[0].save("saved")
    actors[1].restore("saved")
    assert actors[1].episodes == ["a", 2]
    for actor in actors:
        step(actor, 2, 1), step(actor, "a", 1)
    jax.tree.map(np.testing.assert_array_equal, *(table.sample(2).items for table in tables))


def test_a_call_out_of_turn_names_its_episode_and_changes_nothing(refused):
    parts, start = parts_of("dqn", Numbered(), n_step=1), np.zeros(2, np.float32)
    actor = parts.serving_actor(parts.learner(table := parts.table()), table, max_episodes=2)
    with refused("episode 'a' is not open"):
        actor.observe("a", start, 0.0, False, False)
    with refused("episode 'a'", "NaN"):
        actor.select_action("a", start * np.nan)
    with refused("first argument is the episode's id"):
        actor.select_action(start, "a")
    assert actor.episodes == []
    actor.select_action("a", start), actor.select_action("b", start)
    with refused("episode 'b'", "has not observed"):
        actor.select_action("b", start)
    with refused("episode 'c' cannot begin", "2 are open", "end_episode"):
        actor.select_action("c", start)
    actor.observe("a", start + 1, 0.0, True, False)
    actor.select_action("c", start)
    assert actor.episodes == ["b", "c"] and table.size() == 1
