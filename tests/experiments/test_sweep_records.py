"""A sweep's table is read from its run folders, whatever has happened to them since."""

import json
import shutil
from pathlib import Path

import pytest
from kit import ROOT, rows_of, summary_of, train_small
from studies import graded_runs, shared_programs  # noqa: F401

from troupe.cli.main import main
from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import compare, load_policy, resume, sweep

GRADE = "loss_settings.grade"
DATA = ROOT / "tests" / "data"


def study(**options):
    own = {"out": "s", "seeds": 1, "rerun": False, "metric": "learner/grade", "search": {GRADE: "0..1"}}
    return sweep("ppo", quiet=True, **graded_runs(callbacks=["studies:upsets"], steps=64) | own | options)


def stopped_after(rows, **options):
    Path("ctrl-c-in").write_text(str(rows))
    with pytest.raises(KeyboardInterrupt):
        study(**options)


def grade_in(run):
    return plain(read_mapping(Path(run, "config.yaml")))["loss_settings"]["grade"]


def test_a_population_catches_up_with_a_member_that_was_resumed_alone_and_leaves_its_work_alone():
    options = {"population": 3, "steps": 128, "replace_share": 0.5, "log_every": 16}
    stopped_after(5, **options)
    worst = min(Path("s").glob("member-*"), key=grade_in)
    ahead = resume(worst, quiet=True).params_sha256
    result = study(**options)
    assert [summary_of(each)["env_steps"] for each in Path("s").glob("member-*")] == [128] * 3
    assert summary_of(worst)["params_sha256"] == ahead
    assert [each["steps"] for each in result.generations] == [32, 64, 96, 128]
    assert any("copies" in member for member in result.generations[1]["members"])
    for manifest in Path("s").glob("*/run.json"):  # a pause adds no start
        assert len(json.loads(manifest.read_text())["starts"]) == 2


@pytest.mark.slow
def test_a_member_that_was_resumed_with_other_numbers_is_neither_scored_nor_overwritten():
    stopped_after(2, population=2, steps=96)
    own = resume("s/member-000", learning_rate=1e-4, quiet=True).params_sha256
    result = study(population=2, steps=96)
    assert "resumed with learning_rate 0.0001" in result.members[0]["failure"] and result.best.name == "member-001"
    assert summary_of("s/member-000")["params_sha256"] == own


def test_trials_that_all_failed_for_an_outside_cause_are_listed_with_the_values_that_they_train(refused):
    Path("outage").touch()
    with refused("no trial finished", "licence server"):
        study(trials=10)
    Path("outage").unlink()
    for number, trial in enumerate(study(trials=10).trials):
        assert trial["values"][GRADE] == grade_in(f"s/trial-{number:03d}/seed-0") == pytest.approx(trial["score"])


def test_an_older_sweep_that_lists_other_values_than_its_runs_have_takes_those_of_the_runs():
    shutil.copytree(DATA / "format-2/sweep", "s")
    stored = json.loads(Path("s/sweep.json").read_text())
    stored["trials"][1]["values"]["epochs"] = 3
    Path("s/sweep.json").write_text(json.dumps(stored))
    given = {key: stored["plan"][key] for key in stored["given"]}
    result = sweep("ppo", out="s", seeds=2, trials=2, search={"epochs": [1, 2, 3]}, rerun=False, quiet=True, **given)
    assert [(trial["values"], trial["score"]) for trial in result.trials] == [({"epochs": 2}, 8), ({"epochs": 1}, 8)]


@pytest.mark.parametrize("options", [{"trials": 2}, pytest.param({"population": 2}, marks=pytest.mark.slow)])
def test_a_mistyped_number_of_steps_can_be_taken_back_and_leaves_no_trace(options):
    options = options | {"learning_rate_schedule": "linear", "eval_every": None if "trials" in options else 64}
    options |= {"steps": 128}
    first = str(study(**options))
    shutil.copytree("s", "unbroken")
    stopped_after(1, **options | {"steps": 19200})
    assert str(study(**options)) == first
    stopped_after(1, **options | {"steps": 19200})
    for out in ("s", "unbroken"):
        study(**options | {"steps": 192, "out": out})
    for summary in Path("s").rglob("summary.json"):
        twin = Path("unbroken", *summary.parent.parts[1:])
        assert summary_of(summary.parent)["params_sha256"] == summary_of(twin)["params_sha256"]
        assert [row["steps"] for row in rows_of(summary.parent)] == [row["steps"] for row in rows_of(twin)]


@pytest.mark.slow
def test_a_mistyped_number_of_seeds_can_be_taken_back():
    first = study(trials=1).trials
    stopped_after(3, trials=1, seeds=20)
    assert study(trials=1).trials == first


def test_a_trial_that_failed_once_wins_when_its_seed_has_been_resumed_and_keeps_its_score_when_trained_further(capsys):
    options = {"search": {GRADE: [1, 2]}}
    Path("fail-in").write_text("1")
    failed, other = study(**options).trials
    assert "licence server" in failed["failure"]
    options |= {"minimize": failed["values"][GRADE] < other["values"][GRADE]}
    resume("s/trial-000/seed-0", quiet=True)
    result = study(**options)
    assert result.trials[0] == {"values": failed["values"], "returns": [g := failed["values"][GRADE]], "score": g}
    assert plain(read_mapping(result.best_config))["loss_settings"]["grade"] == g
    resume("s/trial-000/seed-0", steps=96, loss_settings={"grade": 7}, quiet=True)
    assert study(**options).trials == result.trials

    assert main(["eval", "s", "--episodes=1"]) == 0
    assert "s/trial-000/seed-0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sample", "best"), [("format-3/population", "member-001"), ("format-3/pruned", "trial-000/seed-0")]
)
def test_a_stored_sweeps_folder_stands_for_its_best_run_but_is_not_resumed(sample, best, refused):
    shutil.copytree(DATA / sample, "s")
    policies = [load_policy(each).params() for each in ("s", f"s/{best}")]
    assert str(policies[0]) == str(policies[1])
    with refused("is a sweep", "Repeat its command"):
        resume("s")


def test_ctrl_c_at_a_runs_last_row_stops_the_sweep_which_then_has_no_best_run(refused):
    stopped_after(2, trials=2)
    assert not Path("s/trial-001").exists()
    with refused("has no best run yet", "s/trial-000/seed-0"):
        load_policy("s")


@pytest.mark.parametrize("options", [{"trials": 2}, pytest.param({"population": 2}, marks=pytest.mark.slow)])
def test_a_sweeps_folder_stands_for_the_policy_that_won_until_another_command_has_ended(options, refused):
    result = study(**options)
    won, plan = str(load_policy("s").params()), Path("s/sweep.json").read_text()
    with refused("--jobs 10000 starts"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("troupe.experiments.sweeps.choice._BYTES_PER_PROCESS", 1e18)
        study(**options, steps=96, jobs=10_000)
    assert str(load_policy("s").params()) == won and Path("s/sweep.json").read_text() == plan
    resume(result.best, steps=128, keep_checkpoints=1, quiet=True)
    assert str(load_policy("s").params()) == won != str(load_policy(result.best).params())
    assert str(study(**options)) == str(result) and str(load_policy("s").params()) == won
    assert train_small("ppo", env="pure_toys:Cue", init_from="s", steps=64, out="warm").env_steps == 64
    assert len(compare("s").environments[0].groups) == 2
    stopped_after(1, **options, steps=96)
    assert str(load_policy("s").params()) == won


def test_an_older_sweep_keeps_its_best_run_when_a_command_fails(refused):
    shutil.copytree(DATA / "format-2/sweep", "s")
    stored, won = json.loads(Path("s/sweep.json").read_text()), str(load_policy("s").params())
    given = {key: stored["plan"][key] for key in stored["given"]}
    with refused("absent"):
        sweep("ppo", out="s", seeds=2, trials=2, search={"epochs": [1, 2, 3]}, metric="absent", quiet=True, **given)
    assert str(load_policy("s").params()) == won


def heavy(key, params):
    return {"gravity": 12.0}


def test_a_run_that_was_resumed_with_another_randomiser_is_recorded_and_compared_apart(refused):
    settings = {"env": "gymnax/CartPole-v1", "steps": 32, "eval_episodes": 1, "eval_max_steps": 5}
    train_small("ppo", **settings, out="runs/changed")
    with refused("has finished", "randomize=", "would do nothing"):
        resume("runs/changed", randomize=heavy, quiet=True)
    resume("runs/changed", steps=64, randomize=heavy, quiet=True)
    (change,) = json.loads(Path("runs/changed/changes.json").read_text())["changes"]
    assert (change["steps"], change["by"], change["before"]) == (32, "resume", {"randomize": None})
    shutil.copytree("runs/changed", "runs/throughout", ignore=shutil.ignore_patterns("changes.json"))
    assert len(compare("runs").environments[0].groups) == 2
