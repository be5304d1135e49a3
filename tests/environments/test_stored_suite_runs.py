"""Runs that a release stored on tasks whose adapters have changed since. write_suite_samples.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import samples
from kit import ROOT, rows_of

from troupe.agents.building.parts import Parts
from troupe.experiments import compare, load_policy, resume
from troupe.experiments.results.loading import load_all

SAMPLES = ROOT / "tests" / "data" / "format-3-suites"
WEIGHTS = json.loads((SAMPLES / "weights.json").read_text())


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stored_run_keeps_its_policy_and_logs(name):
    policy = load_policy(run := shutil.copytree(SAMPLES / "runs" / name, "run"))
    assert samples.weights(policy) == pytest.approx(WEIGHTS[name])
    assert "replay/size" in compare(run, metric="replay/size").json()


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stored_runs_replay_opens_with_its_own_spaces(name):
    run = Path(shutil.copytree(SAMPLES / "runs" / name, "run"))
    plan, *_ = load_all(run, "last")
    with Parts(plan).table() as table:
        table.restore(run / "checkpoints" / "000001" / "replay")
        assert table.size() == rows_of(run)[-1]["replay/size"] > 0


def test_a_run_on_hanabi_without_its_rules_is_not_trained_further_and_stays_as_it_is(refused, tmp_path):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "run" / "checkpoints").rglob("*.*")}

    shutil.copytree(SAMPLES / "runs" / "dqn-hanabi", "run")
    before = files(), rows_of("run")
    with refused("jaxmarl/hanabi does not fit the run", "Start a new run"):
        resume("run", steps=128, quiet=True)
    assert (files(), rows_of("run")) == before


@pytest.mark.slow
def test_a_run_on_mabrax_goes_on_with_its_replay_and_logs():
    rows = rows_of(shutil.copytree(SAMPLES / "runs" / "td3-hopper", "run"))
    resume("run", steps=96, quiet=True)
    assert rows_of("run")[: len(rows)] == rows and rows_of("run")[-1]["replay/size"] > rows[-1]["replay/size"]
