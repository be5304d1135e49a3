"""The Lagrangian add-on keeps budgets, and a run's best policy is one that kept them."""

import numpy as np
import pytest
from kit import flags, rows_of, small, train_small

from troupe.cli.main import main
from troupe.experiments import evaluate

TOLL = {"env": "teachers:Toll", "add": ["lagrangian"], "eval_episodes": 1}


@pytest.mark.parametrize(("agent", "steps"), [("ppo", 12_000), pytest.param("sac", 8000, marks=pytest.mark.slow)])
def test_the_best_policy_keeps_its_budget_and_earns_nearly_all_that_this_allows(agent, steps):
    settings = small(agent, **TOLL, steps=steps, eval_every=500, learning_rate=1e-3)
    words = ["--lagrangian-cost", "cost", "--lagrangian-budget", "2.5", "--out=run", "--quiet"]
    assert main(["train", agent, *flags(settings), *words]) == 0
    best, rows = evaluate("run", checkpoint="best"), [row for row in rows_of("run") if "eval_return" in row]
    assert best.info["info/cost"] <= 2.5 and best.mean_return > 4.5
    assert max(row["eval_return"] for row in rows) > best.mean_return  # which broke the budget


def test_a_run_that_never_kept_its_budget_says_so_and_has_no_best(capsys, refused):
    settings = small("ppo", **TOLL, env_args={"least": 1}, lagrangian_budget=[2.5])
    assert main(["train", "ppo", *flags(settings), "--out=run"]) == 0
    assert "No evaluation kept the budget" in capsys.readouterr().out.splitlines()[-1]
    with refused("kept its budget"):
        evaluate("run", checkpoint="best")


@pytest.mark.slow
def test_a_price_follows_the_unit_of_its_cost_and_a_slack_budget_costs_nothing():
    def prices(unit):
        own = {"lagrangian_cost": ["cost", "noise"], "lagrangian_budget": [0.5 * unit, 100], "env_args": {"unit": unit}}
        row = rows_of(train_small("ppo", **TOLL, **own))[-1]
        return row["learner/lagrangian/price/cost"], row["learner/lagrangian/price/noise"]

    (plain, slack), (large, _) = prices(1), prices(1000)
    np.testing.assert_allclose(1000 * large, plain, rtol=1e-2)
    assert plain > 0 == slack


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "one budget for each"),
        ({"lagrangian_budget": [1, 2]}, "one budget for each"),
        ({"lagrangian_budget": [1], "lagrangian_cost": ["price"]}, "price"),
    ],
)
def test_a_budget_that_does_not_fit_is_refused(changes, words, refused):
    with refused(words):
        train_small("ppo", **TOLL | changes)
