"""Nested keys, other rankings, the winner's fresh seeds, pruning, and sweeps that grow."""

import json
from pathlib import Path

import optuna
import pytest
from kit import flags, rows_of, small, summary_of
from studies import graded_runs, shared_programs  # noqa: F401

from troupe.cli.main import main
from troupe.experiments import compare, resume, sweep, train
from troupe.experiments.sweeps.ranking import Ranking

GRADE = "loss_settings.grade"


def study(**options):
    return sweep("ppo", out="s", quiet=True, **{"seeds": 1, "rerun": False} | graded_runs() | options)


def starts():
    return {str(path.parent): len(json.loads(path.read_text())["starts"]) for path in Path("s").glob("*/*/run.json")}


def test_a_search_over_the_environments_arguments_reports_its_winner_on_fresh_seeds(capsys):
    settings = small("ppo", env="studies:Paid", steps=16, out="s", seeds=1, jobs=1)
    assert main(["sweep", "ppo", *flags(settings), "--search", "env_args.wage=[1,2.5]"]) == 0
    table = capsys.readouterr().out.splitlines()
    assert [line.split()[1:] for line in table[1:3]] == [["20", "20", "2.5"], ["8", "8", "1"]]
    assert table[3].endswith("on fresh seeds: return 20 (20)")
    (again,) = Path("s/rerun").glob("*/seed-1000")
    assert train("ppo", config="s/best.yaml", seed=1000, quiet=True).params_sha256 == summary_of(again)["params_sha256"]
    assert sum(len(group.scores) for each in compare("s").environments for group in each.groups) == 2


def test_the_same_runs_are_ranked_by_any_metric_either_way_at_the_end_or_over_the_curve():
    def best(**ranking):
        result = study(search={GRADE: [1, 3]}, metric="learner/late", **ranking)
        return str(result).splitlines()[1].split()[1:]

    assert best() == ["3", "3", "3"]
    begun = starts()
    assert best(minimize=True) == ["1", "1", "1"]
    assert best(whole_curve=True) == ["-0.5", "-0.5", "1"]
    assert starts() == begun


def test_a_seed_that_never_reaches_the_target_has_no_steps_to_it():
    settings = small("ppo", env="studies:Paid", steps=32, eval_every=16, target_return=10)
    options = {"search": {"env_args.wage": [1, 2]}, "metric": "env_steps", "minimize": True, "rerun": False}
    trials = sweep("ppo", seeds=1, quiet=True, **options, **settings).trials
    assert {trial["values"]["env_args.wage"]: trial["score"] for trial in trials} == {1: None, 2: 16}


def test_a_curves_rows_weigh_as_much_as_their_steps(refused):
    rows = [{"steps": 10, "x": 1}, {"steps": 20}, {"steps": 40, "x": 5}, {"steps": 50, "x": None}]
    curve = Ranking("x", whole_curve=True)
    assert [curve.score(rows, until=steps) for steps in (5, 20, 30)] == [1, 1, (10 * 1 + 30 * 5) / 40]
    assert curve.score(rows[1:], after=10, until=20) is None
    with refused("x is not finite"):
        curve.score(rows)


def test_a_range_of_a_losss_float_is_not_one_of_whole_numbers():
    grades = [
        trial["values"][GRADE] for trial in study(search={GRADE: "0..1"}, trials=3, metric="learner/grade").trials
    ]
    assert len(set(grades)) == 3 and all(0 < grade < 1 for grade in grades)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"search": {"loss_settings.grad": [1, 2]}}, ["no loss has a setting 'grad'", "Did you mean grade"]),
        ({"search": {"env_args.continous": [True, False]}}, ["search", "continous"]),
        ({"search": {"learning_rate.x": [1, 2]}}, ["no setting 'learning_rate.x'"]),
        ({"search": {"grade": [1, 2]}}, ["write loss_settings.grade"]),
        ({"search": {"learning_rate": [1e-3, 1e-2]}}, ["learning_rate is both set, to 0.005, and searched over"]),
        ({"search": {GRADE: [1, 2]}, "loss_settings": {"grade": 3}}, ["loss_settings.grade is both set, to 3"]),
        ({"search": {"env": ["toys:Cue", "toys:Recall"]}}, ["env is set to pure_toys:Cue, which the search lacks"]),
        ({"search": {"add": [[], ["rnd"]]}}, ["does not search over add"]),
        ({"search": {"rnd_scale": [1, 2]}, "add": ["rnd"], "rnd_scale": 3}, ["rnd_scale is both set, to 3"]),
        ({"prune": True}, ["Add --search"]),
        ({"search": {GRADE: [1, 2]}, "pruner": "medium"}, ["Did you mean median"]),
        ({"search": {GRADE: [1, 2]}, "prune": True, "eval_every": 0}, ["--eval-every"]),
        ({"search": {"steps": [64, 128]}, "prune": True}, ["cannot search over steps"]),
    ],
)
def test_bad_input_is_named_before_anything_trains(options, words, refused):
    with refused(*words):
        study(**options)
    assert not Path("s").exists()


def test_a_metric_that_is_never_logged_is_named_before_the_first_trial_ends(refused):
    with refused("no metric 'learner/grad'", "Did you mean learner/grade"):
        study(search={GRADE: [1, 2]}, metric="learner/grad")
    assert [row["steps"] for run in starts() for row in rows_of(run)] == [32]
    assert sorted(trial["score"] for trial in study(search={GRADE: [1, 2]}, metric="learner/grade").trials) == [1, 2]


def test_trials_behind_the_median_are_pruned_and_the_others_end_as_they_would_without():
    search = {GRADE: "0..1"}
    result = study(search=search, trials=10, prune=True, metric="learner/grade")
    finished = []
    for number, trial in enumerate(result.trials):
        grade, run = trial["values"][GRADE], Path(f"s/trial-{number:03d}/seed-0")
        middle = sorted(finished)[(len(finished) - 1) // 2 : len(finished) // 2 + 1]
        is_behind = len(finished) >= 5 and grade < sum(middle) / len(middle)
        assert (trial.get("pruned_at"), rows_of(run)[-1]["steps"]) == ((32, 32) if is_behind else (None, 128))
        finished += [] if is_behind else [grade]
    assert 5 <= len(finished) < 10 and "pruned at 32" in str(result)
    whole = sweep("ppo", out="whole", seeds=1, search=search, trials=1, quiet=True, **graded_runs())
    assert whole.trials[0]["values"] == result.trials[0]["values"]
    assert len({summary_of(f"{each}/trial-000/seed-0")["params_sha256"] for each in ("s", "whole")}) == 1


def test_a_pruned_trial_stays_pruned_until_it_is_resumed_or_pruning_is_left_out():
    def scores(**options):
        trials = study(search={GRADE: [1, 2, 9]}, metric="learner/grade", **options).trials
        return {trial["values"][GRADE]: (trial["score"], number) for number, trial in enumerate(trials)}

    pruner = optuna.pruners.ThresholdPruner(lower=5, n_warmup_steps=2)
    first, begun = scores(pruner=pruner), starts()
    assert [first[grade][0] for grade in (1, 2, 9)] == [None, None, 9]
    assert scores(pruner=pruner) == first and starts() == begun
    assert rows_of(run := f"s/trial-{first[1][1]:03d}/seed-0")[-1]["steps"] == 64
    assert f"left out {run}: it was pruned at step 64." in str(compare("s"))
    # By another ranking the finished trial would be pruned, and the pruned ones would not.
    assert scores(pruner=optuna.pruners.ThresholdPruner(upper=5), minimize=True) == first and starts() == begun
    assert resume(run, quiet=True).env_steps == 128
    assert [score for _, (score, _) in sorted(scores(pruner=pruner).items())] == [1, None, 9]
    assert [score for _, (score, _) in sorted(scores().items())] == [1, 2, 9]


@pytest.mark.slow
@pytest.mark.parametrize("pruner", ["halving", "hyperband"])
def test_a_pruner_that_is_started_again_decides_as_one_that_was_not(pruner):
    options = {"search": {GRADE: "0..1"}, "pruner": pruner, "metric": "learner/grade", "minimize": True}
    study(**options, trials=3)
    broken = study(**options, trials=6).trials
    Path("s").rename("broken")
    assert study(**options, trials=6).trials == broken and any("pruned_at" in trial for trial in broken)


def test_a_sweep_takes_more_seeds_and_steps_and_redoes_nothing(refused):
    options = {"search": {GRADE: [1, 2]}, "learning_rate_schedule": "linear", "metric": "steps"}
    study(**options)
    begun = starts()
    assert [trial["returns"] for trial in study(**options, seeds=2).trials] == [[128, 128]] * 2
    assert len(starts()) == 4 and begun.items() <= starts().items()
    assert [trial["returns"] for trial in study(**options, seeds=3, steps=192).trials] == [[192] * 3] * 2
    assert set(starts().values()) == {2}
    rates = [[row["learner/learning_rate"] for row in rows_of(f"s/trial-000/seed-{seed}")] for seed in (0, 2)]
    assert rates[0] == rates[1] and len(rates[0]) == 6  # the late seed has had the same schedule
    with refused("has seeds 3, not 2"):
        study(**options, seeds=2, steps=192)
    begun = starts()
    assert [trial["returns"] for trial in study(**options, seeds=3).trials] == [[128] * 3] * 2 and starts() == begun
    with refused("has steps 128, not 64"):
        study(**options, seeds=3, steps=64)


def test_a_seed_that_was_resumed_with_other_numbers_does_not_score_for_its_trial(refused):
    options = {"search": {GRADE: [1]}, "metric": "learner/grade"}
    with refused("no trial finished", "without pruning"):
        study(**options, pruner=optuna.pruners.ThresholdPruner(lower=5))
    resume("s/trial-000/seed-0", loss_settings={"grade": 7}, quiet=True)
    with refused("resumed with loss_settings.grade 7, and the sweep has 1"):
        study(**options)
