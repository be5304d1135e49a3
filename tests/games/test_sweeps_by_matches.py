"""Sweeps over a zero-sum game, in which every run's return against itself is 0."""

from pathlib import Path

import optuna
import pytest
from kit import on_request, small

from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import sweep

NEVER, LEARNS = 1e-12, 1e-2  # learning rates


def study(env="games:Nim", **options):
    settings = small("ppo", env=env, steps=8192, num_envs=32, eval_episodes=50, discount=1.0)
    del settings["learning_rate"]
    own = {"out": "s", "seeds": 1, "rerun": False, "quiet": True, "search": {"learning_rate": [LEARNS, NEVER]}}
    return sweep("ppo", **settings | own | options)


def by_rate(rows, key="score"):
    return {row["values"]["learning_rate"]: row.get(key) for row in rows}


def test_a_search_over_a_zero_sum_game_is_won_by_the_trial_that_wins_the_matches():
    result = study()
    scores = by_rate(result.trials)
    assert scores[LEARNS] > 0 > scores[NEVER] and "return in matches" in str(result)
    assert plain(read_mapping(result.best_config))["learning_rate"] == LEARNS


@on_request
def test_the_winners_fresh_seeds_play_the_same_rivals_and_matches_have_no_curve(refused):
    assert study(rerun=True).rerun[0] > 0
    with refused("zero-sum", "without --whole-curve"):
        study(whole_curve=True)


@on_request
def test_in_a_zero_sum_game_the_member_that_loses_copies_the_one_that_wins():
    result = study(population=2, eval_every=4096, rerun=True)
    members = result.generations[0]["members"]
    assert by_rate(members)[LEARNS] > 0 > by_rate(members)[NEVER]
    assert by_rate(members, "copies")[LEARNS] is None and by_rate(members, "copies")[NEVER] is not None
    assert study(population=2, eval_every=4096, rerun=True) == result


@on_request
def test_in_a_zero_sum_game_a_pruner_sees_the_return_against_random_play():
    options = {"pruner": optuna.pruners.ThresholdPruner(lower=0.4), "eval_every": 4096}
    trials = study(**options).trials
    assert by_rate(trials, "pruned_at") == {LEARNS: None, NEVER: 4096}
    assert study(**options).trials == trials


@on_request
def test_trials_that_tie_in_a_cooperative_game_keep_their_returns():
    result = study("games:FriendlyNim", search={"learning_rate": [NEVER, 2 * NEVER]}, steps=1024)
    returns = [float(plain(read_mapping(each))["eval_return"]) for each in Path("s").glob("*/*/summary.json")]
    assert [trial["score"] for trial in result.trials] == pytest.approx(returns) and "in matches" not in str(result)
