"""Batches that exist once in a process, speak torch, and reset within the step. The torch cases need it installed."""

import contextlib
import importlib.util

import gymnasium
import numpy as np
import pytest
import simulators
from batches import play
from kit import rows_of, summary_of, train_small

from troupe.cli.main import main
from troupe.configs import RunConfig
from troupe.environments.host.vector_pool import autoreset_mode
from troupe.environments.opening import open_environment
from troupe.experiments import evaluate, load_policy, record, resume, train
from troupe.learners import Loss

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is no dependency")
LIBRARIES = ["numpy", pytest.param("torch", marks=needs_torch)]
POINTING = {"env": "simulators:Pointing", "num_envs": 6}
THREADS, RAW = {"actors": 2, "replay": "memory"}, {"normalize_rewards": False}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(simulators, "made", [])


def opened(name="Pointing", **arguments):
    return contextlib.closing(open_environment(RunConfig(env=f"simulators:{name}", env_args=arguments), 3, [0]))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_simulator_trains_and_is_evaluated_in_its_one_instance(library):
    words = f"ppo --env simulators:Pointing --env-args library={library} --num-envs 30 --sequence-length 8 --steps 6000"
    assert main(["train", *words.split(), "--discount=0.5", "--policy-lag=1", "--out=run", "--quiet"]) == 0
    assert [each.closes for each in simulators.made] == [1]
    simulators.made.clear()  # as in a new process
    assert summary_of("run")["eval_return"] > 3.5  # of 3.9; doing nothing earns 2
    evaluated = [row["steps"] for row in rows_of("run") if "eval_return" in row]
    assert evaluated == [1680, 3360, 5040, 6000], "ten of the longest episodes lie between, in whole rounds"
    played = evaluate("run", episodes=25)
    assert sorted(set(played.lengths)) == [3, 4, 5] and played.episodes == 25 and played.mean_return > 3.5
    assert [(each.num_envs, each.closes) for each in simulators.made] == [(20, 1)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_its_time_limits_are_bootstrapped(library):
    """Reward 1 for ever is worth 1 / (1 - γ) = 5. Cut off after four steps, it would be worth under 3."""
    train_small("ppo", **POINTING, env_args={"flat": True, "library": library}, discount=0.8, steps=3000, out="run")
    value = load_policy("run").value({"policy": np.zeros(1, np.float32)})
    assert value == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["Pointing", "AsAVectorEnv", "as_gymnasium_makes_it"])
def test_the_steps_whose_next_observation_is_unknown_are_marked(name, library):
    with opened(name, library=library) as environment:
        for time in range(1, 13):
            before, action = environment.observation["policy"], np.zeros((3, 1), np.float32)
            step, ended = environment.step(action), time % np.array([3, 4, 5]) == 0
            np.testing.assert_equal((step.last(), step.discount, action), (ended, 1, 0))
            np.testing.assert_equal(environment.unknown_rows, ended)
            after = environment.observation["policy"]
            np.testing.assert_equal(step.observation["policy"], np.where(ended[:, None], before, after))
            assert (before != after).all()


@pytest.mark.parametrize("library", LIBRARIES)
def test_last_observations_are_used_where_it_gives_them(library):
    with opened(library=library, final=True) as environment:
        *_, step = (environment.step(np.zeros((3, 1), np.float32)) for _ in range(3))
    assert (step.observation["policy"][:, 0] == 7).tolist() == [True, False, False]


@pytest.mark.parametrize(("mode", "cure"), [("next", "NEXT_STEP"), ("never", "DISABLED")])
def test_one_that_does_not_reset_within_the_step_is_refused(mode, cure, refused):
    with refused("taken to reset within the step", cure), opened(mode=mode) as environment:
        play(environment, 100)


def test_a_simulator_does_not_take_the_mode_that_a_sync_batch_left_in_gymnasiums_default_metadata(monkeypatch):
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", "NextStep")
    with opened("as_gymnasium_makes_it") as environment:
        assert autoreset_mode(environment.pool.env) == gymnasium.vector.AutoresetMode.SAME_STEP


def test_a_declared_autoreset_mode_is_believed(monkeypatch):
    monkeypatch.setattr(simulators.Pointing, "metadata", {"autoreset_mode": "SameStep"}, raising=False)
    with opened(mode="next") as environment:  # as a task whose first step never pays would look
        assert len(play(environment, 100)) == 100


@needs_torch
def test_bfloat16_tensors_with_gradients_are_read(monkeypatch):
    show = simulators.Pointing.show
    monkeypatch.setattr(
        simulators.Pointing, "show", lambda self: {"policy": show(self)["policy"].bfloat16().requires_grad_()}
    )
    with opened(library="torch") as environment:
        np.testing.assert_allclose(environment.observation["policy"], simulators.made[0].target, atol=0.01)


def test_no_step_joins_what_came_before_an_evaluation_to_what_came_after():
    def loss(step, config, networks):
        batch = step.batch
        is_joined = (batch.next_observation["policy"][:, :-1] == batch.observation["policy"][:, 1:])[..., 0]
        metrics = {
            "broken": (~is_joined & ~batch.last[:, :-1]).sum(),
            "unmarked": (batch.last[:, :-1] != batch.first[:, 1:]).sum(),
        }
        return Loss(networks.unroll(step.params["network"], batch).value.mean(), metrics)

    train_small("impala", **POINTING, loss=loss, sequence_length=8, eval_every=30, steps=300, out="run")
    rows = [row for row in rows_of("run") if "learner/broken" in row]
    assert len(rows) > 3 and not any(row["learner/broken"] or row["learner/unmarked"] for row in rows)


def test_an_instance_is_evaluated_on_called_resumed_and_left_open():
    simulator, settings = simulators.Pointing(6, flat=True), {"sequence_length": 4, "minibatches": 2, "quiet": True}
    double = [lambda run, _: run.call_environments("set_pay", 2.0)]
    result = train("ppo", simulator, steps=96, info=["miss"], callbacks=double, eval_max_steps=4, out="run", **settings)
    assert result.eval_return == pytest.approx(2 * (3 + 4 + 4 + 3 + 4 + 4 + 3 + 4 + 4 + 3) / 10)
    assert rows_of("run")[-1]["info/miss"] > 0
    assert resume("run", env=simulator, callbacks=[], steps=192, quiet=True).env_steps == 192
    assert not simulator.closes


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"actors": 2, "replay": "memory"}, "cannot have --actors"),
        ({"actors": 1}, "cannot have --actors"),
        ({"env_workers": 1}, "cannot have env_workers"),
        ({"eval_env_args": {"flat": True}}, "Drop eval_env_args"),
        ({"hindsight": 2}, "hindsight needs an instance of its own"),
    ],
)
def test_what_needs_a_second_instance_is_refused(settings, words, refused):
    with refused(words):
        train_small("sac", **POINTING, **settings)
    assert [each.closes for each in simulators.made] in ([], [1])


def test_dqn_learns_the_true_values_where_a_time_limit_comes_without_its_last_observation():
    settings = {"num_envs": 12, "n_step": 2, "steps": 6000, "eval_episodes": 0}
    train_small("dqn", env="simulators:Wheel", **settings, out="run")
    values = load_policy("run").action_values(np.eye(3, dtype=np.float32)).max(axis=1)
    np.testing.assert_allclose(values, [22 / 7, 30 / 7, 32 / 7], atol=0.05)


def counts_false_steps(step, config, networks, *, original):
    """For sequences of the wheel's steps."""
    batch = step.raw_batch
    place, next_place = batch.observation.argmax(axis=-1), batch.next_observation.argmax(axis=-1)
    false = ((next_place != (place + 1) % 3) | (batch.reward != place + 1)).sum()
    false += ((next_place[:, :-1] != place[:, 1:]) & ~batch.last[:, :-1]).sum()
    false += (batch.last[:, :-1] != batch.first[:, 1:]).sum()
    return original(step, config, networks) + Loss(0.0, {"false": false, "endings": batch.last.sum()})


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("r2d2", {"env": "simulators:Wheel"}),
        ("r2d2", {"env": "simulators:WheelAsAVectorEnv", **THREADS}),  # on the device
        pytest.param("ppo", {"env": "simulators:Wheel", **RAW}, marks=pytest.mark.slow),
        pytest.param(
            "ppo", {"env": "simulators:WheelAsAVectorEnv", **THREADS, "devices": 2, **RAW}, marks=pytest.mark.slow
        ),
        pytest.param("impala", {"env": "simulators:WheelAsAVectorEnv", "actors": 1, **RAW}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_no_loss_gets_a_step_whose_next_observation_is_unknown(agent, settings):
    """Some episodes are cut at their first step, and some at the first step of a round."""
    settings = settings | {"env_args": {"spread": 2}, "num_envs": 10, "eval_episodes": 0, "steps": 600}
    train_small(agent, **settings, loss=counts_false_steps, out="run")
    rows = [row for row in rows_of("run") if "learner/false" in row]
    assert rows and all(row["learner/endings"] and not row["learner/false"] for row in rows)


def test_a_run_resumes_just_before_the_time_limit_of_all_its_episodes():
    settings = {"env": "simulators:Wheel", "env_args": {"limit": 24}, "eval_episodes": 0}
    train_small("dqn", **settings, steps=92, out="run")
    assert resume("run", steps=112, quiet=True).episodes == 4


def test_a_simulator_that_shows_no_whole_step_is_refused(refused):
    with refused("final_obs"):
        train_small("dqn", env="simulators:Wheel", env_args={"limit": 1}, eval_episodes=0)


def test_a_recording_leaves_out_the_step_whose_next_observation_is_unknown(trained):
    run = trained("ppo", env="simulators:WithACriticGroup", steps=32)
    assert record(run, "wheel.npz", episodes=5).lengths == (3,) * 5
    with np.load("wheel.npz") as arrays:
        assert len(arrays["rewards"]) == 10
        np.testing.assert_equal(arrays["next_observations/critic"], np.roll(arrays["observations/critic"], 1, axis=1))


def test_only_the_critic_reads_the_group_that_is_named_for_it(trained):
    policy = load_policy(trained("ppo", env="simulators:WithACriticGroup", steps=32))
    assert list(policy.spec.observation) == ["policy"]
    values = [policy.value({"policy": np.zeros(1), "critic": each}) for each in np.eye(3)]
    assert values[1] != values[2]


@pytest.mark.parametrize(("is_finite_horizon", "discount"), [(False, 1), (True, 0)])
def test_isaac_lab_has_discrete_columns_and_a_finite_horizon_ends_its_episodes(is_finite_horizon, discount):
    with opened("IsaacLab", is_finite_horizon=is_finite_horizon) as environment:
        first, _, last = (environment.step(np.zeros(3, np.int32)) for _ in range(3))
    np.testing.assert_equal(first.observation["policy"], first.observation["critic"].argmax(axis=1))
    np.testing.assert_equal((first.discount, last.last(), last.discount), (1, True, discount))


@pytest.mark.parametrize("name", ["Unseeded", "UnseededVectorEnv"])
def test_a_reset_that_takes_no_seed_is_refused(name, refused):
    with refused(f"simulators:{name}", "reset() takes no seed", "def reset(self, *, seed=None, options=None)"):
        train_small("ppo", env=f"simulators:{name}")
