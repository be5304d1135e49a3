"""A loaded policy under `jit` and `vmap`, and inside an environment in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import opponents
import pytest
import toys
import worlds
from kit import assert_trees_close, train_small

from troupe.agents import build
from troupe.experiments import export_policy, load_policy

CUES = np.array([[-1.0], [1.0], [1.0]], np.float32)


def untrained(env, agent="ppo", **settings):
    parts = build(agent, env, hidden_sizes=[8], **settings)
    return parts.policy(parts.learner(parts.table()))


def test_a_loaded_policy_plays_inside_an_environment_of_a_compiled_run():
    assert train_small("ppo", steps=800, out="player").eval_return == 8
    result = train_small("ppo", env=opponents.Watched, env_args={"run": "player"}, steps=32)
    assert result.eval_return == 8


@pytest.mark.slow
def test_an_environment_carries_the_memory_of_a_recurrent_policy():
    settings = {"core": "gru", "core_size": 8, "learning_rate": 0.02, "eval_episodes": 16}
    assert train_small("ppo", env="pure_toys:Recall", steps=4000, out="player", **settings).eval_return == 1
    env = opponents.WatchedRecall("player")

    def play(key):
        state, _ = env.reset(key)
        return jax.lax.scan(lambda state, _: env.step(key, state, 5), state, length=3)[1].reward.sum()

    assert jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), 16)).tolist() == [1] * 16


def test_under_jit_and_vmap_a_policy_gives_the_actions_that_it_gives_outside():
    env = toys.Spaces("all", "all")
    policy, seen = untrained(env), [dict(env.reset(seed=seed)[0]) for seed in range(3)]
    batch = jax.tree.map(lambda *rows: np.stack(rows), *seen)
    for traced in (jax.jit(policy), jax.jit(jax.vmap(policy))):
        assert_trees_close(traced(batch), policy(batch), 1e-3)


def test_values_and_probabilities_can_be_traced_too():
    actor_critic, q_learner = untrained(toys.Cue()), untrained(toys.Cue(), "dqn")
    for method in (actor_critic.value, actor_critic.probabilities, q_learner.action_values):
        assert_trees_close(jax.jit(jax.vmap(method))(CUES), method(CUES))


def test_a_policy_can_be_loaded_and_given_a_constant_while_jax_traces():
    run, loaded = train_small("ppo", steps=16), []

    @jax.jit
    def act(offset):
        loaded.append(load_policy(run))
        return loaded[0](CUES[0]) + offset

    assert act(0) == loaded[0](CUES[0])


def test_a_traced_policy_obeys_its_mask_and_is_refused_without_it(refused):
    policy, masks = untrained(worlds.Masked()), np.eye(4, dtype=np.int8)
    assert jax.vmap(lambda mask: policy(worlds.BLANK, {"action_mask": mask}))(masks).tolist() == [2, 3, 4, 5]
    for call in (policy, jax.jit(policy)):
        with refused("got no mask", "policy(observation, info)"):
            call(worlds.BLANK)


def test_step_draws_actions_with_its_key():
    policy, many = untrained(toys.Cue()), np.ones((4000, 1), np.float32)
    draw = jax.jit(lambda seed: policy.step(many, policy.initial_state, key=jax.random.key(seed))[0])
    assert np.mean(draw(0) == 6) == pytest.approx(policy.probabilities([1.0])[1], abs=0.03)
    assert (draw(0) == draw(0)).all() and (draw(0) != draw(1)).any()


def test_what_a_trace_would_freeze_or_misread_is_refused(refused):
    plain, recurrent = untrained(toys.Cue()), untrained(toys.Cue(), core="gru", core_size=4)
    with refused("recurrent", "policy.step(observation, state)"):
        jax.jit(lambda: recurrent(CUES[0]))()
    with refused("sample=True", "key="):
        jax.jit(lambda: plain(CUES[0], sample=True))()
    with refused("observation has shape (3,)", "Box("):
        jax.jit(plain)(jnp.zeros(3))
    with refused("policy.initial_state"):
        recurrent.step(CUES[0], jnp.zeros(7))


def test_a_jax_export_runs_under_vmap_as_the_manual_shows():
    policy = untrained(toys.Cue(continuous=True))
    exported = jax.export.deserialize(bytearray(export_policy(policy).read_bytes()))
    assert_trees_close(jax.vmap(jax.custom_batching.sequential_vmap(exported.call))(CUES), policy(CUES), 1e-5)
