"""Fitted Q evaluation, against the exact values of a small chain."""

import json

import numpy as np
import pytest
from kit import cue_dataset, rows_of, small

from troupe.cli.main import main
from troupe.experiments import estimate, evaluate, load_policy, record, train

STATES, DISCOUNT = 4, 0.9
REWARDS = np.array([[0.0, -1], [1, 0], [0, 2], [3, 1]])


def moves(state, action):
    """Action 1 goes right four times in five, and otherwise back to the start. Action 0 stays."""
    return 0.8 * np.eye(STATES)[(state + 1) % STATES] + 0.2 * np.eye(STATES)[0] if action else np.eye(STATES)[state]


def write_chain(terminates, chance_of_right=0.5):
    """Episodes are cut after 6 steps. With `terminates`, going right from the last state ends one."""
    random, rows = np.random.default_rng(0), []
    for _ in range(5000):
        state = 0
        for step in range(6):
            action = int(random.random() < chance_of_right)
            after, ends = random.choice(STATES, p=moves(state, action)), terminates and (state, action) == (3, 1)
            rows.append((np.eye(4)[state], action, REWARDS[state, action], np.eye(4)[after], ends, step == 5))
            if ends:
                break
            state = after
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    np.savez("chain.npz", **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def exact_value(right, terminates):
    """Solves the Bellman equation of a policy that goes right with these chances."""
    policy = np.stack([1 - np.array(right), right], axis=1)
    goes_on = np.array([[moves(s, a) * (1 - (terminates and (s, a) == (3, 1))) for a in (0, 1)] for s in range(4)])
    step = np.einsum("sa,sat->st", policy, goes_on)
    return np.linalg.solve(np.eye(STATES) - DISCOUNT * step, (policy * REWARDS).sum(axis=1))[0]


def go_right(seen):
    return 1


def stop_at_the_end(seen):
    return int(seen.argmax() < 3)


@pytest.mark.parametrize(
    ("terminates", "policy", "right"),
    [
        (False, stop_at_the_end, [1, 1, 1, 0]),
        pytest.param(True, go_right, [1, 1, 1, 1], marks=pytest.mark.slow),
        pytest.param(False, go_right, [1, 1, 1, 1], marks=pytest.mark.slow),
    ],
)
def test_an_estimate_matches_the_exact_value_with_time_limits_and_terminations(terminates, policy, right):
    write_chain(terminates)
    found, exact = estimate(policy, "chain.npz", discount=DISCOUNT), exact_value(right, terminates)
    assert found.mean_return == pytest.approx(exact, rel=0.03, abs=0.1)
    assert found.low < exact < found.high < found.low + 1.5
    assert found.data_return == pytest.approx(exact_value([0.5] * 4, terminates), rel=0.06)
    assert found.untried_share == 0


def test_a_policy_that_the_data_never_tried_gets_a_reason_and_no_number(capsys):
    record("teachers:follow_the_cue", "cue.npz", env="toys:Cue", episodes=40)
    assert main(["estimate", "teachers:always_high", "--dataset=cue.npz", "--discount=0.3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mean_return"] is found["low"] is None and "never did" in found["reason"]
    assert found["untried_share"] == pytest.approx(0.5, abs=0.1)


def right_and_then_wrong(step, config, networks):
    seen = step.batch.observation
    label = (seen[:, 0] > 0) ^ (step.learner_steps > 200)
    return -networks.policy(step.params["policy"], seen).log_prob(label.astype(int)).mean()


def test_a_run_without_an_environment_keeps_the_checkpoint_with_the_best_estimate(capsys):
    cue_dataset(expert_share=0.5)
    settings = small("iql", dataset="cue.npz", steps=400, eval_every=200, learning_rate=0.05)
    settings["loss"] = {"policy": right_and_then_wrong}
    result = train("iql", out="run", quiet=True, **settings | {"env": None})
    first, last = (row["estimated_return"] for row in rows_of(result) if "estimated_return" in row)
    assert (first, last) == pytest.approx((2, 0), abs=0.1) and result.estimated_return == last
    assert [evaluate(result, env="toys:Cue", checkpoint=each).mean_return for each in ("best", "last")] == [8, 0]
    assert load_policy(result, checkpoint="best")([1.0]) == 6

    assert main(["estimate", "run", "--checkpoint", "best"]) == 0
    assert "estimated return 2 (95% interval" in capsys.readouterr().out.replace("1.999", "2").replace("2.001", "2")


@pytest.mark.parametrize(
    ("words", "message"), [([], "Add --dataset"), (["--dataset=cue.npz", "--discount=1"], "every episode terminates")]
)
def test_an_estimate_that_has_no_meaning_is_refused(words, message, capsys):
    cue_dataset()
    assert main(["estimate", "teachers:always_high", *words]) == 1
    assert message in capsys.readouterr().err
