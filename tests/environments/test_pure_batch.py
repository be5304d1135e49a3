import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pure_envs import Count

from troupe.environments import PureStep
from troupe.environments.pure.batch import PureBatch
from troupe.environments.pure.traced import TracedEnvironment
from troupe.environments.specs.reading import Reading
from troupe.runtime.errors import TroupeError


def batch_of(env, count):
    return PureBatch(TracedEnvironment(env, type(env).__name__, Reading()), count)


def play(batch, actions):
    """The last state, and for each step the observation acted on and the result."""

    def step(state, inputs):
        following, result = batch.step(inputs[0], state, inputs[1])
        return following, (state.observation, result)

    first, *keys = jax.random.split(jax.random.key(0), len(actions) + 1)
    return jax.jit(lambda: jax.lax.scan(step, batch.reset(first), (jnp.stack(keys), jnp.asarray(actions))))()


def test_a_batch_resets_without_a_false_step_and_keeps_time_limits_apart():
    actions = np.random.default_rng(0).choice(2, (40, 6), p=[0.8, 0.2]).astype(np.int32)
    _, (acted_on, result) = jax.device_get(play(batch_of(Count(length=3), 6), actions))
    time = np.zeros(6, int)
    for index, action in enumerate(actions):
        assert acted_on[index, :, 0].tolist() == time.tolist()
        time += 1
        last = (action == 1) | (time == 3)
        assert result.observation[index, :, 0].tolist() == result.info["time"][index].tolist() == time.tolist()
        assert result.last[index].tolist() == last.tolist()
        assert result.discount[index].tolist() == (1 - action).tolist()
        assert result.tally.score[index].tolist() == result.tally.length[index].tolist() == time.tolist()
        time[last] = 0
    draws = result.observation[..., 1][result.last]
    assert len(set(draws)) == len(draws) > 80


def test_an_accelerator_gets_the_same_episodes_as_a_cpu(monkeypatch):
    actions = np.random.default_rng(1).choice(2, (12, 4)).astype(np.int32)
    on_cpu = play(batch_of(Count(), 4), actions)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.tree.map(np.testing.assert_array_equal, play(batch_of(Count(), 4), actions), on_cpu)


def test_nan_is_named_with_its_environment_and_first_step():
    batch = batch_of(Count(nan_at=3), 2)

    def faults_after(actions):
        state, _ = play(batch, actions)
        return state.fault, state.steps

    batch.check(*faults_after([[1, 1]] * 4))
    with pytest.raises(TroupeError, match=r"Count \(environment 1, step 4\): observation is NaN"):
        batch.check(*faults_after([[1, 1], [1, 0]] + [[0, 0]] * 9))


def test_an_environment_may_call_an_exported_function():
    double = jax.export.export(jax.jit(lambda x: 2 * x))(np.float32(1)).call

    class Calls(Count):
        def reset(self, key):
            state, observation = super().reset(key)
            return state, observation.at[0].set(double(jnp.float32(4)) + double(state[1]) * 0)

        def step(self, key, state, action):
            state, step = super().step(key, state, action)
            return state, step._replace(reward=jax.jit(double)(action + 1.0))

    _, (acted_on, result) = play(batch_of(Calls(), 2), [[0, 1], [0, 0]])
    assert (acted_on[..., 0].tolist(), result.reward.tolist()) == ([[8, 8], [1, 8]], [[2, 4], [2, 2]])


def test_actions_arrive_in_the_environments_form_and_a_state_may_hold_keys_and_change_type():
    class Echo:
        action_space = gymnasium.spaces.Box(2, 6, (1,))
        observation_space = gymnasium.spaces.Dict(
            {"sum": gymnasium.spaces.Box(0, 99, ()), "code": gymnasium.spaces.Discrete(3, start=5)}
        )

        def reset(self, key):
            return {"key": key, "sum": 0}, {"sum": 0, "code": 5}

        def step(self, key, state, action):
            total = state["sum"] + action[0]
            return state | {"sum": total}, PureStep({"sum": total, "code": 7}, 0, False, False)

    state, (_, result) = play(batch_of(Echo(), 1), np.array([-1, 0.25, 3], np.float32).reshape(3, 1, 1))
    assert result.observation["sum"].ravel().tolist() == [2, 6.5, 12.5]
    assert result.observation["code"].ravel().tolist() == [2, 2, 2]
    assert all(np.asarray(leaf).dtype.kind in "fiu" for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, a: (s, PureStep(jnp.ones(2), 1 if a else 0, False, False)), r"cannot be traced.*test_pure_batch"),
        (lambda s, a: (s, PureStep(np.array([a, a]), 0, False, False)), "cannot be traced.*numpy"),
        (lambda s, a: (s, (jnp.ones(2), 0, False, False)), "step must return"),
        (lambda s, a: (s, PureStep(jnp.ones(3), 0, False, False)), r"observation has shape \(3,\)"),
        (lambda s, a: (s, PureStep(jnp.ones(2), jnp.ones(2), False, False)), r"reward has shape \(2,\)"),
        (lambda s, a: (s[:1], PureStep(jnp.ones(2), 0, False, False)), "must keep its structure"),
        (lambda s, a: ((s[0], jnp.ones(4)), PureStep(jnp.ones(2), 0, False, False)), r"state\[1\] is \(\) after"),
    ],
)
def test_an_environment_that_cannot_be_compiled_is_named_with_the_cause(step, message):
    class Faulty(Count):
        def step(self, key, state, action):
            return step(state, action)

    with pytest.raises(TroupeError, match=f"^Faulty.*{message}"):
        batch_of(Faulty(), 2)
