"""Each example improves its own objective."""

import importlib

import numpy as np
import pytest
from kit import ROOT, rows_of


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, **arguments):
        result = importlib.import_module(name).main(**arguments)
        return result, lambda key: [row[key] for row in rows_of(result) if key in row]

    return run


def test_the_new_dqn_loss_balances_the_pole_longer(run):
    result, series = run("dqn_loss", steps=8000)
    assert result.eval_return > 4 * series("episode_return")[0]
    assert series("learner/v")[-1] > 10


def test_maml_is_good_only_after_adapting(run):
    _, series = run("maml")
    assert series("validation/loss")[-1] < series("validation/before_adapting")[-1] / 5
    assert series("validation/loss")[-1] < series("validation/loss")[0] / 1.5


def test_stein_particles_fit_the_data_and_stay_apart(run):
    result, series = run("stein_ensemble")
    assert series("learner/error")[-1] < series("learner/error")[0] / 3
    assert series("learner/disagreement")[-1] > 1e-3
    assert result.eval_return > -4


def test_the_graph_policy_finds_the_best_node(run):
    result, series = run("graph_policy")
    assert series("episode_return")[0] < -0.3
    assert result.eval_return > -0.05


def test_a_simulator_that_drives_the_loop_learns_to_hold_its_level(run):
    (before, after), _ = run("simulator")
    assert after < 0.04 < 0.1 < before


def test_an_auxiliary_head_learns_the_dynamics_while_ppo_learns_the_task(run):
    result, series = run("auxiliary_head")
    assert series("learner/prediction/error")[-1] < series("learner/prediction/error")[0] / 10
    assert result.eval_return > -4


@pytest.mark.slow
def test_curiosity_opens_a_lock_that_ppo_alone_gives_up_on(run):
    for seed in range(3):
        assert run("rnd", seed=seed)[0].eval_return == 1
        assert run("rnd", seed=seed, rnd_scale=0.0)[0].eval_return < 0.1


@pytest.mark.slow
def test_hindsight_learns_to_flip_bits_and_dqn_alone_does_not(run):
    settings = {"bits": 10, "steps": 16_000, "hidden_sizes": [64], "eval_episodes": 20, "eval_every": 0}
    assert run("bit_flipping", **settings)[1]("eval_success_rate")[-1] > 0.8
    assert run("bit_flipping", **settings, hindsight=0)[1]("eval_success_rate")[-1] < 0.2


@pytest.mark.slow
def test_compiled_hindsight_flips_twenty_bits(run):
    _, series = run("bit_flipping_in_jax", eval_episodes=100, eval_every=0)
    assert series("eval_success_rate")[-1] > 0.9 and series("time/program")


def test_chunks_of_actions_from_a_wanderers_data_lead_to_the_goal(run):
    result, _ = run("flow_q_learning", steps=600)
    assert result.eval_return > -6 and np.load("wandering.npz")["rewards"].sum() / 200 < -12


@pytest.mark.slow
def test_a_world_model_learns_in_imagination_to_swing_up_a_pendulum_whose_speed_is_hidden(run):
    result, series = run("dreamer")
    assert series("episode_return")[0] < -800 and result.eval_return > -500
