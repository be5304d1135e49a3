"""Policies, exports, videos, plots and sweeps."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import imageio.v3
import jax
import numpy as np
import pytest
import toys
from kit import assert_trees_close, rows_of, small, train_small

from troupe.agents import build
from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import evaluate, export_policy, load_policy, plot, save_run, sweep
from troupe.experiments.results.plotting import curves


def test_a_loaded_and_an_exported_policy_normalise_scale_and_remember():
    settings = {"normalize_observations": True, "core": "lstm", "core_size": 4, "learning_rate": 0.02}
    run = train_small("ppo", env="Pendulum-v1", env_args={"max_episode_steps": 10}, **settings)
    policy, exported = load_policy(run), jax.export.deserialize(bytearray(export_policy(run).read_bytes()))
    env, actions = gymnasium.make("Pendulum-v1"), []
    for _ in range(2):
        (observation, _), state = env.reset(seed=0), np.zeros(exported.in_avals[-1].shape, np.float32)
        policy.reset()
        for _ in range(5):
            actions.append(policy(observation))
            action, state = exported.call(observation, state)
            assert_trees_close(action, actions[-1], 1e-5)
            assert env.action_space.contains(actions[-1])
    assert_trees_close(actions[:5], actions[5:])
    assert actions[0] != actions[1]  # the same observation, with another memory
    assert exported.fun_name == "troupe_policy_v1"


ONLY_JAX = """
import json, sys
sys.path += ["only-jax", "policy.jax"]
import jax, numpy
exported = jax.export.deserialize(bytearray(open("policy.jax", "rb").read()))
print(json.dumps([exported.call(numpy.float32([cue])).tolist() for cue in (-1, 1)]))
"""


def test_an_exported_policy_acts_the_same_with_only_jax(trained):
    run = trained("td3")
    export_policy(run, "policy.jax")
    assert b"torsos.py" not in Path("policy.jax").read_bytes()
    Path("only-jax").mkdir()
    for entry in Path(jax.__file__).parents[1].iterdir():
        if re.fullmatch(r"(jax|jaxlib|numpy|scipy|ml_dtypes|opt_einsum)(\.libs)?", entry.name):
            Path("only-jax", entry.name).symlink_to(entry)
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-c", ONLY_JAX], timeout=300)
    policy = load_policy(run)
    np.testing.assert_allclose(json.loads(printed), [policy([-1.0]), policy([1.0])], rtol=1e-6)


def test_nested_spaces_load_and_export_in_the_environments_own_form(refused):
    parts = build("impala", "toys:Spaces", env_args={"observation": "all", "action": "all"}, hidden_sizes=[8])
    run = save_run(parts, parts.learner(parts.table()), "run")
    policy, env = load_policy(run), toys.Spaces("all", "all")
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(policy(observation))
    exported = jax.export.deserialize(bytearray(export_policy(run, "elsewhere/p.jax").read_bytes()))
    assert_trees_close(exported.call(jax.tree.map(jax.numpy.asarray, dict(observation))), policy(observation), 1e-3)
    with refused("one observation of Dict("):
        policy(np.zeros(3))
    with refused("NaN"):
        policy(observation | {"scalar": np.nan})


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_a_video_shows_the_episodes(name, trained):
    evaluate(trained("ppo"), episodes=2, video=name)
    frames = imageio.v3.imread(name, plugin="FFMPEG" if "mp4" in name else "pillow")
    assert frames.min() < 20 < 180 < frames.max()
    assert len(frames) == 16 or "gif" in name  # a GIF merges equal frames


def test_a_sweep_ranks_its_trials_resumes_and_plots_by_setting(refused):
    settings = small("ppo", steps=800) | {"out": "sweep", "seeds": 2, "rerun": False, "quiet": True}
    settings["search"] = {"learning_rate": "log:1e-3..1e-2", "minibatches": [2, 4]}
    del settings["learning_rate"], settings["minibatches"]
    first = sweep("ppo", trials=1, **settings)
    written = Path("sweep/trial-000/seed-0/summary.json").stat().st_mtime_ns
    shutil.rmtree("sweep/trial-000/seed-1/checkpoints")  # as if it had been killed in the second seed
    Path("sweep/trial-000/seed-1/summary.json").unlink()

    result = sweep("ppo", trials=2, **settings)
    assert result.trials[0] == first.trials[0] != result.trials[1]
    assert Path("sweep/trial-000/seed-0/summary.json").stat().st_mtime_ns == written
    best = max(result.trials, key=lambda trial: trial["score"])
    assert plain(read_mapping(result.best_config)).items() >= best["values"].items()
    assert str(result).splitlines()[1].split()[0] == str(result.trials.index(best))

    lines = curves(["sweep"], "episode_return")["toys:Cue"]
    assert len(lines) == 2
    finals = [
        [row for row in rows_of(f"sweep/trial-000/seed-{seed}") if "episode_return" in row][-1] for seed in (0, 1)
    ]
    assert curves(["sweep/trial-000"], "episode_return")["toys:Cue"]["ppo"][1][:, -1].tolist() == [
        row["episode_return"] for row in finals
    ]
    assert imageio.v3.imread(plot("sweep", "curves.png")).std() > 10
    with refused("Did you mean episode_return"):
        plot("sweep", metric="episode_retrun")
