"""What a release stored keeps opening. The files in tests/data are never rewritten; a new format adds its own.

The folders are named for their checkpoints' format. tests/support/write_samples.py wrote format-2, with release 0.1.0,
and write_format_3.py and write_format_4.py the kinds of run and study that each format adds.
"""

import json
import os
import re
import shutil
import socket
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import samples
import yaml
from kit import ROOT, Background, rows_of, small, some_of, summary_of

from troupe.configs.catalog import BUILT_IN
from troupe.experiments import compare, load_policy, record, resume, sweep, train
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.replay.datasets.loading import load_dataset

FORMAT_1 = ROOT / "tests" / "data" / "format-1"
ACTIONS = json.loads((FORMAT_1 / "actions.json").read_text())  # of each run's policy, on `observations`
FORMAT_2 = ROOT / "tests" / "data" / "format-2"
ANSWERS = json.loads((FORMAT_2 / "answers.json").read_text())  # of each run's policy, to `samples.questions`
FORMAT_3 = ROOT / "tests" / "data" / "format-3"
WEIGHTS = json.loads((FORMAT_3 / "weights.json").read_text())  # of each run, by `samples.weights`
FORMAT_4 = ROOT / "tests" / "data" / "format-4"
OBSERVATIONS = ROOT / "tests" / "data" / "format-3-observations" / "runs"
# What these hold is stored just as in a run that is always resumed.
RESUMED_ON_REQUEST = ("ddpg", "td3", "sac", "crr", "bc", "dqn", "dqn-own-parts", "dqn-actors", "dqn-callbacks")
RESUMED_ON_REQUEST += ("dqn-masks", "ppo-warm", "ppo-gymnax")
RESUMED_APART = {"dqn-hosted", "ppo-wrapped", "dqn-demonstrations"}  # each has a test of its own


def observations(policy):
    space = policy.spec.observation
    return np.random.RandomState(0).uniform(space.low, space.high, (6, *space.shape)).astype(space.dtype)


@pytest.mark.parametrize("name", ACTIONS)
def test_a_policy_of_format_1_acts_as_it_did(name):
    policy = load_policy(FORMAT_1 / name)
    np.testing.assert_allclose([policy(each) for each in observations(policy)], ACTIONS[name], atol=1e-4)


# Format 1 is converted in the same way for every agent, and these four always resume from format 2.
@pytest.mark.parametrize("name", some_of(ACTIONS, lambda name: name not in ("d4pg", "impala", "r2d2", "vmpo")))
def test_a_run_of_format_1_resumes_with_its_replay(name):
    shutil.copytree(FORMAT_1 / name, "run")
    shutil.copy(FORMAT_1 / "dataset.npz", ".")
    before, size = summary_of("run"), rows_of("run")[-1].get("replay/size", 0)
    assert resume("run", steps=200, quiet=True).learner_steps > before["learner_steps"] > 0
    assert rows_of("run")[-1].get("replay/size", 0) >= size + (100 if name.startswith("dqn") else 0)


def test_a_stored_dataset_export_and_sweep_open():
    dataset = load_dataset(str(FORMAT_1 / "dataset.npz"), None, None)
    assert [len(episode.rewards) for episode in dataset.episodes] == [8] * 4
    assert str(dataset.spec.action) == "Box(2.0, 6.0, (1,))"

    exported = jax.export.deserialize(bytearray((FORMAT_1 / "td3.jax").read_bytes()))
    np.testing.assert_allclose([exported.call(each) for each in observations(dataset)], ACTIONS["td3"], atol=1e-4)

    shutil.copytree(FORMAT_1 / "sweep", "sweep")
    stored = json.loads(Path("sweep/sweep.json").read_text())
    assert sweep("ppo", out="sweep", seeds=1, config="sweep/best.yaml").trials == stored["trials"]


def copy_of_run(name, stored=FORMAT_2):
    """In a copy of its project. The release named a run's data by its whole path."""
    shutil.copytree(stored, ".", ignore=shutil.ignore_patterns("runs", "sweep"), dirs_exist_ok=True)
    config = Path(shutil.copytree(stored / "runs" / name, "run"), "config.yaml")
    config.write_text(re.sub(r"(?m)^(dataset|demonstrations): (?!null)", rf"\1: {Path.cwd()}/", config.read_text()))
    return "run"


def test_there_is_a_stored_run_of_every_agent():
    assert BUILT_IN.keys() <= ANSWERS.keys() | WEIGHTS.keys() | {run.name for run in (FORMAT_4 / "runs").iterdir()}
    for folder, names in ((FORMAT_2, ANSWERS), (FORMAT_3, WEIGHTS)):
        assert names.keys() == {run.name for run in (folder / "runs").iterdir()}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_policy_of_format_2_acts_as_it_did(name):
    run = FORMAT_2 / "runs" / name
    answers = samples.answers(load_policy(run), yaml.safe_load((run / "config.yaml").read_text()))
    for call, expected in ANSWERS[name].items():
        np.testing.assert_allclose(answers[call], expected, atol=1e-4, err_msg=call)


def assert_goes_on(run, **changes):
    """For too few steps to fill replay as far again."""
    before, rows = summary_of(run), rows_of(run)
    result = resume(run, steps=rows[-1]["steps"] + 32, quiet=True, **changes)
    assert result.learner_steps > before["learner_steps"] > 0
    assert rows_of(run)[: len(rows)] == rows
    if size := rows[-1].get("replay/size"):
        from_new_steps = size * (result.env_steps / before["env_steps"] - 1)  # actors overshoot
        assert rows_of(run)[-1]["replay/size"] > max(size, 1.5 * from_new_steps)


@pytest.mark.parametrize(
    "name", some_of(sorted(ANSWERS.keys() - RESUMED_APART), lambda name: name not in RESUMED_ON_REQUEST)
)
def test_a_run_of_format_2_resumes_with_its_replay(name):
    assert_goes_on(copy_of_run(name))


def test_a_run_of_format_2_resumes_once_the_statistics_of_its_wrapper_are_frozen(monkeypatch):
    def frozen(make=samples.normalized_cue):
        env = make()
        env.update_running_mean = False
        return env

    monkeypatch.setattr(samples, "normalized_cue", frozen)
    assert_goes_on(copy_of_run("ppo-wrapped"))


@pytest.mark.slow
def test_a_run_of_format_2_whose_demonstrations_lack_masks_goes_on_only_as_a_new_run(refused):
    rows = rows_of(copy_of_run("dqn-demonstrations"))
    with refused("masked.npz has no action masks"):
        resume("run", steps=200, quiet=True)
    assert rows_of("run") == rows
    record("run", "with-masks.npz", episodes=4)
    settings = small("dqn", env="samples:GatedCue", hidden_sizes=[4], demonstrations="with-masks.npz")
    assert train("dqn", init_from="run", quiet=True, **settings).learner_steps > 0


def test_a_compiled_run_of_format_2_keeps_its_episodes_and_the_steps_that_were_not_yet_items(capsys):
    for steps in (100, 128):  # the second resume finds the old items beside the ring
        result = resume("run" if steps > 100 else copy_of_run("dqn-compiled"), steps=steps, quiet=True)
        assert rows_of("run")[-1]["replay/size"] == steps - 4 * 2
    assert result.episodes == 128 // 8 and not capsys.readouterr().err


def test_a_run_of_format_2_resumes_with_what_troupe_replay_kept():
    run = copy_of_run("dqn-hosted")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Background("replay", "--port", port, "--out", "hosted-replay"):
        assert_goes_on(run, replay=f"127.0.0.1:{port}")


def test_a_callback_finds_its_memory_and_calls_of_format_2(monkeypatch):
    levels = []
    monkeypatch.setattr(samples.LevelledCue, "set_level", lambda _, level: levels.append(level))
    resume(copy_of_run("dqn-callbacks"), steps=144, quiet=True)
    assert [row["rows"] for row in rows_of("run")] == [1, 2, 3]
    assert levels == [3] * 4


def test_a_warm_start_of_format_2_begins_again_without_its_source():
    shutil.rmtree(Path(copy_of_run("ppo-warm"), "checkpoints"))
    Path("run/summary.json").unlink()  # as if it had been killed before its first checkpoint
    assert resume("run", quiet=True).learner_steps == summary_of(FORMAT_2 / "runs/ppo-warm")["learner_steps"]


@pytest.mark.parametrize("saved", ["format-2/parts", "format-3-results/parts"])
def test_the_parts_that_a_loop_saved_go_on(saved):
    parts = table, learner, actor = samples.parts_of_a_loop()
    for name, part in zip(("table", "learner", "actor"), parts, strict=True):
        part.restore(ROOT / "tests/data" / saved / name)
    stored = json.loads((ROOT / "tests/data" / saved / "state.json").read_text())
    assert samples.state_of(*parts) == pytest.approx(stored)
    samples.drive(learner, actor, steps=20)
    assert learner.steps > stored["updates"] and table.size() > stored["items"]


@pytest.mark.parametrize("name", ["discrete.npz", "continuous.npz", "masked.npz", "minari/cue/continuous-v0"])
def test_a_dataset_recorded_beside_format_2_opens_whole(name):
    dataset = load_dataset(str(FORMAT_2 / name), None, None)
    assert [(len(episode.rewards), episode.terminated) for episode in dataset.episodes] == [(8, False)] * 10
    with np.load(FORMAT_2 / (name if name.endswith(".npz") else "continuous.npz")) as arrays:
        for field in ("actions", "rewards"):
            assert np.array_equal(np.concatenate([getattr(each, field) for each in dataset.episodes]), arrays[field])
        assert np.array_equal(
            np.concatenate([each.observations[:-1] for each in dataset.episodes]), arrays["observations"]
        )


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_the_exports_of_format_2_act_as_their_runs(name):
    exported = jax.export.deserialize(bytearray((FORMAT_2 / f"exports/{name}.jax").read_bytes()))
    session = onnxruntime.InferenceSession(FORMAT_2 / f"exports/{name}.onnx")
    state = [np.zeros(each.shape, np.float32) for each in exported.in_avals[1:]]
    for observation, expected in zip(
        samples.questions(samples.Cue.observation_space), ANSWERS[name]["action"], strict=True
    ):
        inputs = {
            key: np.asarray(value)[None]
            for key, value in zip(("observation", "state"), [observation, *state], strict=False)
        }
        action, *state = jax.tree.leaves(exported.call(observation, *state))
        np.testing.assert_allclose([action, session.run(["action"], inputs)[0][0]], [expected] * 2, atol=1e-4)


def test_a_sweep_of_format_2_keeps_its_trials_and_takes_more():
    shutil.copytree(FORMAT_2 / "sweep", "sweep")
    stored = json.loads(Path("sweep/sweep.json").read_text())
    given = {key: stored["plan"][key] for key in stored["given"]}
    trials = sweep("ppo", out="sweep", seeds=2, trials=3, search={"epochs": [1, 2, 3]}, quiet=True, **given).trials
    assert [{key: new[key] for key in old} for new, old in zip(trials, stored["trials"], strict=False)] == stored[
        "trials"
    ]
    assert sorted(trial["values"]["epochs"] for trial in trials) == [1, 2, 3]


def test_runs_of_format_2_compare_as_they_did():
    def groups(comparison):
        (environment,) = comparison["environments"]
        return {group["label"]: (group["scores"], group["iqm"]["value"]) for group in environment["groups"]}

    stored = json.loads((FORMAT_2 / "comparison.json").read_text())
    assert groups(json.loads(compare(FORMAT_2 / "sweep").json())) == groups(stored)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_policy_of_format_3_has_its_weights(name):
    assert samples.weights(load_policy(FORMAT_3 / "runs" / name)) == pytest.approx(WEIGHTS[name])


@pytest.mark.parametrize("name", some_of(WEIGHTS, lambda name: name in ("dqn-compiled", "ppo-opponents")))
def test_a_run_of_format_3_resumes_with_its_replay(name):
    assert_goes_on(shutil.copytree(FORMAT_3 / "runs" / name, "run"))


def test_a_policy_of_format_3_that_reads_the_critics_group_keeps_it():
    assert_goes_on(shutil.copytree(OBSERVATIONS / "ppo-critic-group", "run"))
    assert list(load_policy("run").spec.observation) == ["critic", "policy"]


@pytest.mark.parametrize("declared", [pytest.param({"observation/stack": 0}, marks=pytest.mark.slow), {}], ids=str)
def test_replay_of_format_3_with_a_stack_of_frames_is_kept_whether_or_not_that_is_declared(declared):
    assert_goes_on(shutil.copytree(OBSERVATIONS / "dqn-stack", "run"), stack_axes=declared)
    ring = newest_checkpoint(Path("run/checkpoints")).replay_shape().ring
    assert ring.stack_axes == (None, 0 if declared else None)


def test_a_run_of_format_3_that_misread_ogbenchs_flags_opens_but_goes_on_only_as_a_new_run(refused):
    dataset = shutil.copy(OBSERVATIONS.parent / "ogbench.npz", ".")
    assert load_policy(shutil.copytree(OBSERVATIONS / "iql-ogbench", "run"))([0.0]).shape == (1,)
    with refused("ogbench.npz", "masks", "--init-from"):
        resume("run", steps=200, quiet=True)
    train("iql", dataset=dataset, init_from="run", steps=10, batch_size=8, updates_per_call=10, out="new", quiet=True)
    assert resume("new", steps=20, quiet=True).learner_steps == 20


def test_a_pruned_sweep_and_a_population_of_format_3_keep_their_decisions():
    shutil.copytree(FORMAT_3, ".", ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    trials = json.loads(Path("pruned/sweep.json").read_text())["trials"]
    assert samples.pruned_sweep().trials == trials and any("pruned_at" in trial for trial in trials)
    first = json.loads(Path("population/sweep.json").read_text())["generations"][0]
    schedule = json.loads(Path("population/schedule.json").read_text())["schedule"]
    assert samples.population(steps=64).schedule == schedule
    generations = samples.population(steps=96).generations
    assert first.pop("stage") == "copied" and generations[0] == first and len(generations) == 3
    assert any("copies" in each for each in first["members"])


@pytest.mark.parametrize("name", some_of(sorted(os.listdir(FORMAT_4 / "runs")), lambda name: name == "ppo-waiting"))
def test_a_run_of_format_4_has_its_weights_and_resumes_with_its_replay(name):
    weights = json.loads((FORMAT_4 / "weights.json").read_text())[name]
    assert samples.weights(load_policy(FORMAT_4 / "runs" / name)) == pytest.approx(weights)
    assert_goes_on(copy_of_run(name, FORMAT_4))


def test_a_pruned_sweep_and_a_population_of_format_4_give_their_results_again():
    shutil.copytree(FORMAT_4, ".", ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    pruned, population = (json.loads(Path(name, "results.json").read_text()) for name in ("pruned", "population"))
    assert samples.pruned_sweep().trials == pruned["trials"]
    assert samples.population(steps=96).generations == population["generations"]
