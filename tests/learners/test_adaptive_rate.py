"""`--target-kl`, and `--critics`."""

import dataclasses
import itertools

import numpy as np
import pytest
from kit import plan_of, rows_of, train_small

from troupe.agents.ppo import ppo_loss
from troupe.experiments import resume
from troupe.learners.layout import layouts_of


def logged(name, folder="run"):
    return [row[f"learner/{name}"] for row in rows_of(folder) if f"learner/{name}" in row]


def test_the_kl_stays_near_its_target_from_a_rate_that_is_far_too_low():
    settings = {"env": "Pendulum-v1", "sequence_length": 64, "epochs": 4, "minibatches": 4, "steps": 10_000}
    train_small("ppo", **settings, learning_rate=1e-5, target_kl=0.002, eval_episodes=0, out="run")
    assert 0.002 / 3 < np.median(logged("kl")[5:]) < 0.002 * 3 and np.median(logged("learning_rate")) > 1e-4


def test_the_logged_rate_is_the_one_that_was_applied_also_after_a_resume():
    kls = np.array([0.1, 0.1, 0.01, 0.001, 0.001, 0.001, 0.001, 0.019, 0.021, 0.0051], np.float32)

    def loss(step, config, networks):
        kl = np.asarray(kls)[None] @ (np.arange(len(kls)) == step.learner_steps)
        return dataclasses.replace(ppo_loss(step, config, networks), metrics={"kl": kl[0]})

    settings = {"optimizer": "sgd", "momentum": 0, "max_gradient_norm": None, "epochs": 1, "minibatches": 1}
    train_small("ppo", **settings, loss=loss, learning_rate=6e-3, target_kl=0.01, steps=80, log_every=16, out="run")
    resume("run", steps=160, quiet=True)
    expected = np.array([4, 8 / 3, 8 / 3, 4, 6, 9, 10, 10, 20 / 3, 20 / 3]) / 1000
    rows = [row for row in rows_of("run") if "learner/learning_rate" in row]
    one_call = [
        row
        for before, row in itertools.pairwise([{"learner_steps": 0}, *rows])
        if row["learner_steps"] == before["learner_steps"] + 1
    ]
    assert len(one_call) >= 6
    for row in one_call:
        assert row["learner/learning_rate"] == pytest.approx(expected[row["learner_steps"] - 1], rel=1e-5)
        assert row["learner/update_norm"] / row["learner/gradient_norm"] == pytest.approx(
            row["learner/learning_rate"], rel=1e-4
        )


@pytest.mark.parametrize("agent", ["td3", "sac", "crossq"])
def test_five_critics_are_traced_through_every_loss(agent):
    one = layouts_of(plan_of(agent, critics=1).agent.groups)["critic"]
    assert plan_of(agent, critics=5).step.layouts["critic"].size == 5 * one.size
