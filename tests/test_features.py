"""Every cell of docs/reference/features.md trains to its end from the command line, or is refused by name."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from beacons import Beacon, JaxBeacon
from features import AGENTS, KINDS, LOOPS, OPTIONS, REFUSED, WAYS, covering_runs, is_slow, suits, tables
from kit import MODEL_FREE, ROOT, flags, rows_of, small, summary_of

from troupe.agents import build
from troupe.cli.main import main
from troupe.experiments import load_policy, record, save_run

RUNS = covering_runs(seed=0)
_COSTLY = {"ray", "processes", "actors", "shards", "simba"}
_CHEAP = [(agent, run) for agent, run in RUNS if not {agent, *run} & _COSTLY and not is_slow(run)]
# The quick tests have one cheap run for each loop, with and without --vectorize.
ALWAYS = [*{run & {*LOOPS, "vectorised"}: (agent, run) for agent, run in reversed(_CHEAP)}.values()]
# They also have the first run, which is on Ray with most features at once. A warm start would make it train twice.
ALWAYS.append((RUNS[0][0], RUNS[0][1] - {"warm"}))
STEPS = 192
SETTINGS = {
    "actors": {"actors": 1},
    "threads": {"actors": 2, "replay": "memory"},
    "lag": {"policy_lag": 1},
    "ray": {"actors": 1, "launcher": "ray"},
    "dataset": {"dataset": "recorded.npz", "steps": 40},
    "memory": {"replay": "memory"},
    "reverb": {"replay": "reverb"},
    "shards": {"replay_shards": 2},
    "processes": {"seeds": 2, "jobs": 2},
    "vectorised": {"seeds": 2, "vectorize": True},
    "info": {"info": ["cost"]},
    "workers": {"env_workers": 1},
    "core": {"core": "lstm", "core_size": 4},
    "network": {"network": "beacons:torso"},
    "raw": {"normalize_observations": False},
    "prioritised": {"prioritized": True},
    "hindsight": {"hindsight": 2},
    "demonstrations": {"demonstrations": "recorded.npz"},
    "warm": {"init_from": "source"},
    "callbacks": {"callbacks": ["beacons:count_rows"]},
    "evaluation": {"eval_every": 16},
    "devices": {"devices": 2},
    "learners": {"learners": 2},
}
ENV_ARGS = {"continuous": "continuous", "masks": "masks", "nested": "nested", "images": "images", "hindsight": "goals"}


def env_args(run):
    return {argument: True for name, argument in ENV_ARGS.items() if name in run}


def command(agent, run, out):
    env = "beacons:JaxBeacon" if run & {"in_jax", "compiled"} else "beacons:Beacon"
    settings = small(agent, env=env, env_args=env_args(run), steps=STEPS, log_every=32, eval_episodes=2, timeout=120)
    for name in sorted(run & SETTINGS.keys()):
        settings |= SETTINGS[name]
    settings |= {"sequence_length": 4} if agent == "bc" and "core" in run else {}  # so that each device gets some
    if "loss" in run:
        has_several = agent != "dqn" and AGENTS[agent] & {"off_policy", "offline"}
        settings["loss"] = {"policy": "beacons:loss"} if has_several else "beacons:loss"
        settings["loss_settings"] = {"reads_info": "info" in run}
    return ["sweep" if "seeds" in settings else "train", agent, *flags(settings), "--out", out, "--quiet"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The bytes of what `troupe record` writes on a run's environment."""
    folder = tmp_path_factory.mktemp("recorded")

    def of(run):
        source = folder / "-".join(["run", *sorted(run & {*ENV_ARGS, "in_jax"})])
        if not source.exists():
            env = "beacons:JaxBeacon" if "in_jax" in run else "beacons:Beacon"
            parts = build("impala", env, env_args=env_args(run), hidden_sizes=[8], image_torso="flatten")
            save_run(parts, parts.learner(parts.table()), source)  # untrained, since it plays at random
            record(source, source / "data.npz", episodes=10, random_fraction=1)
        return (source / "data.npz").read_bytes()

    return of


def name_of(value):
    return value if isinstance(value, str) else "-".join(name for name in WAYS | KINDS | OPTIONS if name in value)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("agent", "run"),
    [*ALWAYS, *(pytest.param(*each, marks=pytest.mark.slow) for each in RUNS if each not in ALWAYS)],
    ids=name_of,
)
def test_these_features_train_together_to_the_end(agent, run, recorded):
    if run & {"dataset", "demonstrations"}:
        Path("recorded.npz").write_bytes(recorded(run))
    if "warm" in run:
        alike = run & {*ENV_ARGS, "in_jax", "dataset", "core", "network", "raw"}
        assert main([*command(agent, alike, "source"), "--eval-episodes=0"]) == 0
    assert main(command(agent, run, "out")) == 0
    folders = [Path("out")] if "alone" in run else sorted(Path("out").glob("trial-*/seed-*"))
    assert "alone" in run or (len(folders) == 2 and Path("out/best.yaml").exists())
    for folder in folders:
        assert_trained(folder, run, SETTINGS["dataset"]["steps"] if "dataset" in run else STEPS)

    if "resume" in run:
        rows, steps = rows_of(folder), rows_of(folder)[-1]["steps"] + STEPS
        assert main(["resume", str(folder), f"--steps={steps}", "--quiet"]) == 0
        assert_trained(folder, run, steps)
        assert rows_of(folder)[: len(rows)] == rows and summary_of(folder)["learner_steps"] > rows[-1]["learner_steps"]
    for ending in (name.removeprefix("to_") for name in sorted(run & {"to_jax", "to_onnx"})):
        assert main(["export", str(folder), f"--out=policy.{ending}"]) == 0
        assert_acts_as_its_run(Path(f"policy.{ending}"), folder, run)


def assert_trained(folder, run, steps):
    """To the end, in the loop that was asked for, and with each feature's trace in what the run wrote."""
    summary, rows = summary_of(folder), rows_of(folder)
    assert rows[-1]["steps"] >= steps and summary["learner_steps"] > 0 == summary["skipped_updates"]
    assert math.isfinite(summary["eval_return"])
    keys = {key for row in rows for key in row}
    is_compiled = "compiled" in run or {"dataset", "memory"} <= run
    has_compiled_actors = "in_jax" in run and bool(run & {"actors", "ray"})
    assert any(row.get("time/program") for row in rows) == (is_compiled or has_compiled_actors)
    assert ("actors/steps_per_second" in keys) == bool(run & {"actors", "ray"})
    assert ("waiting/environments" in keys) == (not is_compiled and "dataset" not in run)
    assert ("info/cost" in keys) == ("info" in run)
    assert any(key.endswith("/mine") for key in keys) == ("loss" in run)
    assert (folder / "start").exists() == ("warm" in run)
    counted = [row["rows"] for row in rows if "rows" in row]
    assert counted == list(range(1, len(counted) + 1)) and bool(counted) == ("callbacks" in run)
    layout = json.dumps(json.loads(max(folder.glob("checkpoints/*/policy.json")).read_text()))
    assert ("mine" in layout) == ("network" in run)
    assert ("lstm" in layout) == ("core" in run)


def assert_acts_as_its_run(file, folder, run):
    """At an episode's start, where standing still is forbidden."""
    if "in_jax" in run:
        observation, info = jax.tree.map(np.asarray, JaxBeacon(**env_args(run)).reset(jax.random.key(0))[1]), {}
    else:
        observation, info = Beacon(**env_args(run)).reset(seed=0)
    expected = load_policy(folder)(observation, info)
    if "action_mask" in info:
        observation = observation if isinstance(observation, dict) else {"observation": observation}
        observation |= {"action_mask": info["action_mask"]}
    if file.suffix == ".jax":
        exported = jax.export.deserialize(bytearray(file.read_bytes()))
        leaves = jax.tree.leaves(observation)
        leaves += [np.zeros(each.shape) for each in exported.in_avals[len(leaves) :]]
        leaves = [np.asarray(leaf, each.dtype) for leaf, each in zip(leaves, exported.in_avals, strict=True)]
        action = jax.tree.leaves(exported.call(*jax.tree.unflatten(exported.in_tree, leaves)[0]))[0]
    else:
        session = onnxruntime.InferenceSession(file)
        parts = jax.tree.leaves_with_path({"observation": observation})
        inputs = {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray([leaf]) for path, leaf in parts}
        for each in session.get_inputs():
            dtype = each.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
            inputs[each.name] = inputs.get(each.name, np.zeros((1, *each.shape[1:]))).astype(dtype)
        action = session.run(["action"], inputs)[0][0]
    np.testing.assert_allclose(action, expected, atol=1e-4)


@pytest.mark.parametrize("pair", REFUSED, ids=name_of)
def test_this_pair_is_refused_by_name(pair, recorded, capsys):
    run = set(pair)
    if not run & LOOPS.keys():  # the one that each of the two needs
        needs = {"offline": "dataset", "learners": "actors", "workers": "host", "vectorised": "compiled"}
        run.add(next(loop for name, loop in needs.items() if name in run))
    if run & {"dataset", "demonstrations"}:
        Path("recorded.npz").write_bytes(recorded(run))
    agent = next(agent for agent in AGENTS if suits(agent, run))
    capsys.readouterr()
    assert main(command(agent, run, "out")) == 1
    assert REFUSED[pair] in capsys.readouterr().err.partition("error: ")[2]
    assert not list(Path().glob("out/**/checkpoints/*"))


def test_every_agent_is_in_the_table_and_is_trained():
    assert set(MODEL_FREE) == AGENTS.keys() == {agent for agent, run in RUNS if not is_slow(run)}


def test_the_manual_shows_these_tables():
    page = (ROOT / "docs/reference/features.md").read_text()
    assert all(f"\n\n{table}\n" in page for table in tables()), "paste what `python tests/support/features.py` prints"
