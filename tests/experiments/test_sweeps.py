import itertools
import json
import shutil
from pathlib import Path

import optuna
import pytest
from kit import ROOT, flags, small

from troupe.cli.main import main
from troupe.configs.catalog import config_type
from troupe.configs.layers import all_settings
from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import sweep
from troupe.experiments.sweeps.search_space import SearchSpace

STORED = ROOT / "tests" / "data" / "format-1" / "sweep"


def suggested(search, count, seed=0):
    space, trials = SearchSpace(search, all_settings(config_type("ppo")), "ppo"), []
    for _ in range(count):
        trials.append({"values": space.suggest(trials, seed), "score": -len(trials)})
    return [tuple(trial["values"].values()) for trial in trials]


@pytest.mark.parametrize("seed", range(5))
def test_each_choice_comes_once_before_any_comes_twice(seed):
    lambdas, verbosity = [0.5, 0.8, 0.9, 0.95], optuna.logging.get_verbosity()
    assert sorted(suggested({"gae_lambda": lambdas}, 4, seed)) == [(each,) for each in lambdas]
    beside_a_range = suggested({"gae_lambda": lambdas, "learning_rate": "log:1e-4..1e-2"}, 4, seed)
    assert sorted(first for first, _ in beside_a_range) == lambdas
    grid = suggested({"gae_lambda": lambdas, "epochs": "1..4"}, 16, seed)
    assert sorted(grid) == list(itertools.product(lambdas, range(1, 5)))
    assert optuna.logging.get_verbosity() == verbosity


def test_choices_read_as_they_were_meant(refused):
    assert sorted(suggested({"dataset": "../a[1].npz,../b.npz"}, 2)) == [("../a[1].npz",), ("../b.npz",)]
    assert sorted(suggested({"epochs": "(1, 2)"}, 2)) == sorted(suggested({"epochs": range(1, 3)}, 2)) == [(1,), (2,)]
    with refused("learning_rate", "A comma parts a list"):
        suggested({"learning_rate": "0,001"}, 1)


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
    assert "value_cost 0.125" in capsys.readouterr().err
