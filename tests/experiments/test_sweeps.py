import itertools
import json
import pickle
import shutil
from pathlib import Path

import optuna
import pytest
from kit import ROOT, cue_dataset, flags, small, some_of
from studies import graded

from troupe.cli.main import main
from troupe.configs.catalog import config_type
from troupe.configs.layers import Layer, settle
from troupe.configs.sweep import SweepConfig
from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import compare, resume, sweep
from troupe.experiments.sweeps.choice import choose_runner
from troupe.experiments.sweeps.job_process import portable
from troupe.experiments.sweeps.jobs import Job
from troupe.experiments.sweeps.search_space import SearchSpace
from troupe.experiments.training.settings import settle_run

STORED = ROOT / "tests" / "data" / "format-1" / "sweep"


def suggested(search, count, seed=0):
    space, tried = SearchSpace(search, config_type("ppo")(), "ppo"), []
    for number in range(count):
        tried.append(space.suggest(tried, range(0, -number, -1), seed))
    return [tuple(values.values()) for values in tried]


@pytest.mark.parametrize("seed", range(5))
def test_each_choice_comes_once_before_any_comes_twice(seed):
    lambdas, verbosity = [0.5, 0.8, 0.9, 0.95], optuna.logging.get_verbosity()
    assert sorted(suggested({"gae_lambda": lambdas}, 4, seed)) == [(each,) for each in lambdas]
    beside_a_range = suggested({"gae_lambda": lambdas, "learning_rate": "log:1e-4..1e-2"}, 4, seed)
    assert sorted(first for first, _ in beside_a_range) == lambdas
    grid = suggested({"gae_lambda": lambdas, "epochs": "1..4"}, 16, seed)
    assert sorted(grid) == list(itertools.product(lambdas, range(1, 5)))
    assert optuna.logging.get_verbosity() == verbosity


@pytest.mark.parametrize("seed", range(5))
def test_the_first_trials_cover_a_range_evenly(seed):
    assert sorted(int(4 * each) for (each,) in suggested({"gae_lambda": "0..1"}, 4, seed)) == [0, 1, 2, 3]


def test_choices_read_as_they_were_meant(refused):
    assert sorted(suggested({"dataset": "../a[1].npz,../b.npz"}, 2)) == [("../a[1].npz",), ("../b.npz",)]
    assert sorted(suggested({"epochs": "(1, 2)"}, 2)) == sorted(suggested({"epochs": range(1, 3)}, 2)) == [(1,), (2,)]
    with refused("learning_rate", "A comma parts a list"):
        suggested({"learning_rate": "0,001"}, 1)


@pytest.mark.slow
def test_a_sweep_ends_when_all_is_tried_and_goes_on_only_with_the_same_settings(capsys, refused):
    settings = small("ppo", steps=32)
    assert main(["sweep", "ppo", *flags(settings), "--out=s", "--seeds=1", "--search", "gae_lambda=0.5,0.8,0.5"]) == 0
    assert "after 2 trials" in capsys.readouterr().err
    settings |= {"out": "s", "seeds": 1, "search": {"gae_lambda": [0.5, 0.8]}, "quiet": True}
    assert sorted(trial["values"]["gae_lambda"] for trial in sweep("ppo", **settings).trials) == [0.5, 0.8]
    with refused("has search"):
        sweep("ppo", **settings | {"search": {"gae_lambda": [0.5]}})
    del settings["epochs"]
    with refused("has epochs 2, not"):
        sweep("ppo", **settings)


def test_a_stored_sweep_goes_on_with_its_own_settings_where_defaults_have_changed(capsys):
    shutil.copytree(STORED, "s")
    state = json.loads(Path("s/sweep.json").read_text())
    state["plan"] |= {"search": {"gae_lambda": [0.5, 0.8]}, "value_cost": 0.125}  # as if that had been the default
    del state["plan"]["clip_range"]  # as if it had been added since
    state["trials"] = [{"values": {"gae_lambda": 0.8}, "returns": [-1.0], "score": -1.0}] * 2
    Path("s/sweep.json").write_text(json.dumps(state))
    settings = small("ppo", steps=32, hidden_sizes=[4])
    result = sweep("ppo", out="s", seeds=1, search={"gae_lambda": [0.5, 0.8]}, quiet=True, **settings)
    assert [trial["values"]["gae_lambda"] for trial in result.trials] == [0.8, 0.8, 0.5]
    assert plain(read_mapping(Path("s/trial-002/seed-0/config.yaml")))["value_cost"] == 0.125
    warning = capsys.readouterr().err
    assert "value_cost 0.125" in warning and "policy_keys" not in warning  # which is newer than the sweep


UNLUCKY = small("ppo", env="recorded_tasks:Unlucky", num_envs=1, minibatches=1, eval_episodes=1, steps=32)


@pytest.mark.parametrize("lasts", some_of([0, 20], lambda lasts: not lasts))
def test_a_sweep_runs_every_seed_and_counts_those_that_fail(lasts, capsys):
    settings = UNLUCKY | {"env_args": {"lasts": lasts}, "eval_env_args": {"lasts": 99}}
    assert main(["sweep", "ppo", *flags(settings), "--out=s", "--seeds=5", "--jobs=1", "--quiet"]) == 1
    finished = len(list(Path("s").glob("*/*/summary.json")))
    assert 0 < finished < 5
    said = capsys.readouterr().err
    assert f"{5 - finished} of 5 failed" in said and "the reward is NaN" in said
    (group,) = compare("s").environments[0].groups
    assert (len(group.scores), group.failed) == (5, 5 - finished)
    assert not Path("s/best.yaml").exists()


def test_a_seed_that_was_resumed_for_more_steps_does_not_score_for_its_trial(capsys):
    command = ["sweep", "dqn", *flags(small("dqn", steps=16)), "--out=s", "--seeds=1", "--jobs=1", "--quiet"]
    assert main(command) == 1  # it ends before its first update
    resume("s/trial-000/seed-0", steps=64, quiet=True)
    assert main(command) == 1
    assert "resumed with steps 64, and the sweep has 16" in capsys.readouterr().err
    assert not Path("s/best.yaml").exists()


def test_a_trial_without_an_evaluation_is_not_scored_as_zero():
    settings = {key: value for key, value in small("ppo", steps=32).items() if key != "eval_episodes"}
    trials = sweep("ppo", seeds=1, search={"eval_episodes": [0, 1]}, quiet=True, **settings).trials
    assert {trial["values"]["eval_episodes"]: trial["score"] is None for trial in trials} == {0: True, 1: False}


@pytest.mark.parametrize(("flag", "limit"), [("--seeds", "1,000"), ("--trials", "10,000")])
def test_a_sweep_too_large_to_carry_out_is_refused_at_once(flag, limit, capsys):
    # The unknown environment would end at once a sweep that got past the limit.
    assert main(["sweep", "ppo", "--env", "Nowhere-v0", "--jobs=1", flag, "20000"]) == 1
    assert f"at most {limit} " in capsys.readouterr().err
    assert not Path("sweeps").exists()


def test_too_many_choices_or_processes_are_refused(refused):
    with refused("epochs", "at most 10,000 choices", "LOW..HIGH"):
        suggested({"epochs": range(1, 10_002)}, 1)
    run, config = settle("ppo", [Layer(small("ppo"))])
    with refused("--jobs 100000", "memory"):
        choose_runner(
            run, config, {"epochs": [1, 2]}, SweepConfig(seeds=1000, trials=1000, jobs=10**5, vectorize=False)
        )


def test_a_job_reaches_another_process_as_the_config_that_it_would_have_had_here():
    layers = [Layer(small("ppo", add=["rnd"], loss=graded)), Layer({"rnd_scale": 0.5, "loss_settings.grade": 2.0})]
    sent = pickle.loads(pickle.dumps(portable(Job(0, 0, "ppo", layers, "trial-000/seed-0"))))
    assert settle_run("ppo", sent.layers) == settle_run("ppo", layers)


def test_a_sweep_that_is_renamed_goes_on_in_its_new_place():
    def rename(run, row):
        if Path("s").exists():
            Path("s").rename("moved")

    result = sweep("ppo", out="s", seeds=2, quiet=True, callbacks=[rename], **small("ppo", steps=32))
    assert result.best_config.samefile("moved/best.yaml") and not Path("s").exists()
    assert len(list(Path("moved").glob("*/*/summary.json"))) == 2


def test_a_sweeps_dataset_may_move_but_not_change(refused):
    cue_dataset()
    settings = small("bc", steps=10) | {"out": "s", "seeds": 1, "quiet": True}
    trials = sweep("bc", dataset="cue.npz", **settings).trials
    Path("cue.npz").rename("moved.npz")
    assert sweep("bc", dataset="moved.npz", **settings).trials == trials
    cue_dataset(episodes=7)
    with refused("cue.npz", "content differs"):
        sweep("bc", dataset="cue.npz", **settings)
