"""Sweeps over a zero-sum game, in which every run's return against itself is 0."""

import shutil
from pathlib import Path

import games
import optuna
import pytest
from kit import rows_of, small
from studies import shared_programs  # noqa: F401

from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import resume, sweep
from troupe.experiments.sweeps.matches import RIVALS
from troupe.experiments.sweeps.search_space import EVEN_TRIALS

NEVER, LEARNS = 1e-12, 1e-2  # learning rates


class Chores(games.Roles):
    """Each is paid for its own moves alone, and one twice as much as the other."""

    def step(self, key, state, actions):
        state, step = super().step(key, state, actions)
        return state, step._replace(reward=step.reward | {"agent_1": 2 * step.reward["agent_1"]})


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
    resume("s/trial-000/seed-0", steps=9216, keep_checkpoints=1, eval_sample=True, quiet=True)
    assert study().trials == result.trials  # the matches are still played by the policy that ended the trial


def test_teams_whose_returns_are_independent_are_ranked_by_those_even_if_all_trials_tie():
    options = {"env": Chores, "steps": 4096, "search": {"learning_rate": [LEARNS, 2 * LEARNS]}, "whole_curve": True}
    result = study(**options, teams={"one": ["agent_0"], "other": ["agent_1"]})
    assert [trial["score"] for trial in result.trials] == [6, 6] and "in matches" not in str(result)


@pytest.mark.slow
def test_a_population_on_a_game_with_independent_returns_plays_no_matches():
    options = {"env": Chores, "search": {"learning_rate": [LEARNS, 2 * LEARNS]}, "population": 2, "eval_every": 4096}
    result = study(**options, teams={"one": ["agent_0"], "other": ["agent_1"]})
    assert [member["score"] for member in result.members] == [6, 6] and not list(Path("s").rglob("matches.jsonl"))


def test_where_a_match_would_repeat_one_game_the_moves_are_drawn():
    trials = study("games:FixedNim", search={"learning_rate": [NEVER, 2 * NEVER]}, steps=1024).trials
    # With one game from each of two seats, and a tie against itself, a score is a multiple of a half.
    assert any(trial["score"] % 0.5 for trial in trials)


@pytest.mark.slow
def test_a_match_whose_drawn_moves_still_repeat_one_game_is_reported(capsys):
    settings = small("dqn", env="games:FixedNim")
    sweep("dqn", **settings, out="s", seeds=1, rerun=False, quiet=True, search={"epsilon_end": [0.1, 0.2]})
    assert capsys.readouterr().err.count("the same game") == 1


@pytest.mark.slow
def test_a_search_with_more_trials_than_rivals_is_won_by_the_only_one_that_learns():
    rates = [*(NEVER * each for each in range(1, RIVALS + 2)), LEARNS]
    result = study(search={"learning_rate": rates}, opponents=2, rerun=True)
    scores = by_rate(result.trials)
    assert len(scores) == RIVALS + 2 and max(scores, key=scores.get) == LEARNS and result.rerun[0] > 0
    assert result.ranking.by_matches and {row.get("episode_return", 0) for row in rows_of(result.best)} == {0}


@pytest.mark.slow
def test_in_a_zero_sum_game_optuna_proposes_from_the_returns_against_random_play(monkeypatch):
    told, create = [], optuna.trial.create_trial
    monkeypatch.setattr(optuna.trial, "create_trial", lambda **own: told.append(own) or create(**own))
    result = study(search={"learning_rate": "log:1e-8..1e-2"}, trials=EVEN_TRIALS + 1)
    assert len(result.trials) == EVEN_TRIALS + 1 and len(told) == EVEN_TRIALS
    rates = [trial["values"]["learning_rate"] for trial in result.trials[:EVEN_TRIALS]]
    assert told[rates.index(max(rates))]["value"] > told[rates.index(min(rates))]["value"]
    assert plain(read_mapping(result.best_config))["learning_rate"] > 1e-4


@pytest.mark.slow
def test_a_seed_whose_policy_is_lost_is_named_with_the_cure(refused):
    first = study().trials
    resume("s/trial-000/seed-0", steps=9216, keep_checkpoints=1, quiet=True)
    shutil.rmtree("s/trial-000/seed-0/checkpoints/end-8192")
    with refused("trial-000/seed-0", "Move it out of the sweep"):
        study()
    shutil.move("s/trial-000/seed-0", "longer")
    assert study().trials == first


@pytest.mark.slow
def test_the_winners_fresh_seeds_play_the_same_rivals_and_matches_have_no_curve(refused):
    assert study(rerun=True).rerun[0] > 0
    with refused("zero-sum", "without --whole-curve"):
        study(whole_curve=True)


@pytest.mark.slow
def test_in_a_zero_sum_game_the_member_that_loses_copies_the_one_that_wins():
    result = study(population=2, eval_every=4096, rerun=True)
    members = result.generations[0]["members"]
    assert by_rate(members)[LEARNS] > 0 > by_rate(members)[NEVER]
    assert by_rate(members, "copies")[LEARNS] is None and by_rate(members, "copies")[NEVER] is not None
    resume(result.best, steps=9216, keep_checkpoints=1, quiet=True)
    assert study(population=2, eval_every=4096, rerun=True) == result


@pytest.mark.slow
def test_a_population_keeps_to_matches_at_a_pause_where_only_one_member_can_play():
    options = {"population": 2, "eval_every": 4096}
    study(**options)
    resume("s/member-000", steps=16384, quiet=True)
    result = study(**options, steps=12288)
    assert result.ranking.by_matches and result.best.name == "member-001"


@pytest.mark.slow
def test_in_a_zero_sum_game_a_pruner_sees_the_return_against_random_play():
    options = {"pruner": optuna.pruners.ThresholdPruner(lower=0.4), "eval_every": 4096}
    trials = study(**options).trials
    assert by_rate(trials, "pruned_at") == {LEARNS: None, NEVER: 4096}
    assert study(**options).trials == trials


@pytest.mark.slow
def test_trials_that_tie_in_a_cooperative_game_keep_their_returns():
    result = study("games:FriendlyNim", search={"learning_rate": [NEVER, 2 * NEVER]}, steps=1024)
    returns = [float(plain(read_mapping(each))["eval_return"]) for each in Path("s").glob("*/*/summary.json")]
    assert [trial["score"] for trial in result.trials] == pytest.approx(returns) and "in matches" not in str(result)
