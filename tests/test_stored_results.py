"""What release 0.2.0 stored beside its runs keeps opening. tests/support/write_format_3_results.py wrote it."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import samples
from kit import ROOT, rows_of, some_of, summary_of

from troupe.experiments import compare, load_policy, resume
from troupe.replay.datasets.loading import load_dataset

STORED = ROOT / "tests" / "data" / "format-3-results"
WEIGHTS = json.loads((STORED / "weights.json").read_text())


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_policy_has_its_weights(name):
    assert samples.weights(load_policy(STORED / name)) == pytest.approx(WEIGHTS[name])


@pytest.mark.parametrize("name", some_of(sorted(WEIGHTS.keys() - {"own-loop"}), lambda name: "threads" in name))
def test_a_run_resumes_with_its_logs_and_replay(name):
    config = Path(shutil.copytree(STORED / name, "run"), "config.yaml")
    config.write_text(re.sub(r"(?m)^dataset: (?!null)", f"dataset: {STORED}/", config.read_text()))
    before, rows = summary_of("run"), rows_of("run")
    assert resume("run", steps=rows[-1]["steps"] + 32, quiet=True).learner_steps > before["learner_steps"] > 0
    assert rows_of("run")[: len(rows)] == rows
    assert name == "runs/bc" or rows_of("run")[-1]["replay/size"] > rows[-1]["replay/size"] > 32


def test_a_recorded_dataset_opens_whole():
    episodes = load_dataset(str(STORED / "continuous.npz"), None, None).episodes
    assert [(len(episode.rewards), episode.terminated) for episode in episodes] == [(8, False)] * 10
    with np.load(STORED / "continuous.npz") as arrays:
        assert np.array_equal(np.concatenate([episode.rewards for episode in episodes]), arrays["rewards"])


def test_the_exports_act_as_their_run():
    policy, session = load_policy(STORED / "runs/td3"), onnxruntime.InferenceSession(STORED / "td3.onnx")
    exported = jax.export.deserialize(bytearray((STORED / "td3.jax").read_bytes()))
    for observation in samples.questions(samples.Cue.observation_space):
        actions = [exported.call(observation), session.run(["action"], {"observation": observation[None]})[0][0]]
        np.testing.assert_allclose(actions, [policy(observation)] * 2, atol=1e-4)


def test_runs_compare_as_they_did():
    def groups(comparison):
        (environment,) = json.loads(comparison)["environments"]
        return {group["label"]: group["scores"] for group in environment["groups"]}

    today = compare([STORED / "runs/dqn-reverb", STORED / "runs/dqn-threads"]).json()
    assert groups(today) == groups((STORED / "comparison.json").read_text())
