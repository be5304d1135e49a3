"""What a release stored keeps opening. The files in tests/data are never rewritten; a new format adds its own."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from kit import ROOT, rows_of, summary_of

from troupe.experiments import load_policy, resume, sweep
from troupe.replay.datasets.loading import load_dataset

DATA = ROOT / "tests" / "data" / "format-1"
ACTIONS = json.loads((DATA / "actions.json").read_text())  # of each run's policy, on `observations`


def observations(policy):
    space = policy.spec.observation
    return np.random.RandomState(0).uniform(space.low, space.high, (6, *space.shape)).astype(space.dtype)


@pytest.mark.parametrize("name", ACTIONS)
def test_a_stored_run_acts_as_it_did_and_resumes_with_its_replay(name):
    shutil.copytree(DATA / name, "run")
    shutil.copy(DATA / "dataset.npz", ".")
    policy, before, size = load_policy("run"), summary_of("run"), rows_of("run")[-1].get("replay/size", 0)
    np.testing.assert_allclose([policy(each) for each in observations(policy)], ACTIONS[name], atol=1e-4)
    assert resume("run", steps=200, quiet=True).learner_steps > before["learner_steps"] > 0
    assert rows_of("run")[-1].get("replay/size", 0) >= size + (100 if name.startswith("dqn") else 0)


def test_a_stored_dataset_export_and_sweep_open():
    dataset = load_dataset(str(DATA / "dataset.npz"), None, None)
    assert [len(episode.rewards) for episode in dataset.episodes] == [8] * 4
    assert str(dataset.spec.action) == "Box(2.0, 6.0, (1,))"

    exported = jax.export.deserialize(bytearray((DATA / "td3.jax").read_bytes()))
    np.testing.assert_allclose([exported.call(each) for each in observations(dataset)], ACTIONS["td3"], atol=1e-4)

    shutil.copytree(DATA / "sweep", "sweep")
    stored = json.loads(Path("sweep/sweep.json").read_text())
    assert sweep("ppo", out="sweep", seeds=1, config="sweep/best.yaml").trials == stored["trials"]
