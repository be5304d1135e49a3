"""Write a sample of everything that Troupe stores. Run it with a release, in a new folder under tests/data."""

import json
import os
import socket
import subprocess
import zlib
from pathlib import Path

import samples
import yaml
from kit import TROUPE, small

from troupe.experiments import compare, export_policy, load_policy, record, sweep, train

TINY = {"hidden_sizes": [4], "steps": 96, "log_every": 48, "keep_checkpoints": 1, "eval_episodes": 2}
CONTINUOUS = {"env_args": {"continuous": True}}
RAINBOW = {"q_loss": "double_categorical", "dueling": True, "prioritized": True, "noisy": True, "atoms": 5}
RUNS = {
    "dqn": {"loggers": ["tensorboard"], "eval_every": 48},
    "td3": {"normalize_observations": True, "average_decay": 0.9},
    "ppo": {"normalize_observations": True, "core": "lstm", "core_size": 4},
    "dqn-masks": {"env": "samples:GatedCue", "info": ["cost"]},
    **{agent: {} for agent in ("pqn", "ddpg", "sac", "d4pg", "crossq", "mpo", "impala", "vmpo")},
    "r2d2": {"core_size": 4, "min_replay_size": 16},
    "bc": {"dataset": "continuous.npz", **CONTINUOUS},
    "crr": {"dataset": "discrete.npz"},
    "iql": {"dataset": "minari/cue/continuous-v0", **CONTINUOUS},
    "dqn-rainbow": RAINBOW | {"min_value": -1, "max_value": 3},
    "dqn-pixels": {"env": "toys:PixelCue", "image_torso": "flatten", "hidden_sizes": [2]},
    "dqn-callbacks": {"env": "samples:LevelledCue", "callbacks": ["samples:count_rows"]},
    "dqn-demonstrations": {"env": "samples:GatedCue", "demonstrations": "masked.npz"},
    "dqn-own-parts": {"loss": "plugins:scaled", "network": "plugins:torso", "optimizer": "plugins:optimizer"},
    "dqn-compiled": {"env": "pure_toys:Cue", "prioritized": True},
    "dqn-reverb": {"replay": "reverb", "prioritized": True},
    "dqn-actors": {"actors": 1, "replay_shards": 2},
    "sac-hindsight": {"env": "goal_toys:Reach", "hindsight": 2},
    "ppo-gymnax": {"env": "gymnax/CartPole-v1"},
    "ppo-warm": {"init_from": "runs/bc", **CONTINUOUS},
    "ppo-wrapped": {"env": "samples:normalized_cue"},
}
RECORDED = {
    "dqn": ["discrete.npz"],
    "td3": ["continuous.npz", "minari/cue/continuous-v0"],
    "dqn-masks": ["masked.npz"],
}
EXPORTED = ("td3", "ppo")
KEPT_PACKAGES = ("dm-haiku", "jax", "optax", "troupe-rl")


def write_run(name, changes):
    agent = name.partition("-")[0]
    train(agent, out=f"runs/{name}", quiet=True, **small(agent, **TINY | changes))


def write_hosted_run():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*TROUPE, "replay", "--port", str(port), "--out", "hosted-replay"]) as server:
        try:
            write_run("dqn-hosted", {"replay": f"127.0.0.1:{port}"})
        finally:
            server.terminate()


def write_parts():
    table, learner, actor = samples.parts_of_a_loop()
    samples.drive(learner, actor, steps=60)
    for name, part in {"table": table, "learner": learner, "actor": actor}.items():
        part.save(f"parts/{name}")
    Path("parts/state.json").write_text(json.dumps(samples.state_of(table, learner, actor)))


def write_runs_and_datasets():
    os.environ["MINARI_DATASETS_PATH"] = os.path.abspath("minari")
    for name, changes in RUNS.items():
        write_run(name, changes)
        for dataset in RECORDED.get(name, ()):
            record(f"runs/{name}", dataset.removeprefix("minari/"), episodes=10, random_fraction=0.5)
    write_hosted_run()


def write_results():
    Path("exports").mkdir()
    for name in EXPORTED:
        for ending in ("jax", "onnx"):
            export_policy(f"runs/{name}", f"exports/{name}.{ending}")
    settings = small("ppo", **TINY | {"steps": 32})
    settings.pop("epochs")
    sweep("ppo", out="sweep", seeds=2, trials=2, search={"epochs": [1, 2, 3]}, quiet=True, **settings)
    Path("comparison.json").write_text(compare("sweep").json())

    answers = {}
    for run in sorted(Path("runs").iterdir()):
        answers[run.name] = samples.answers(load_policy(run), yaml.safe_load((run / "config.yaml").read_text()))
    Path("answers.json").write_text("{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in answers.items()) + "\n}\n")


def leave_out_this_machine():
    """Paths become relative to this folder, and only a few packages' versions stay."""
    for path in Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    for path in Path().rglob("start/start.json"):
        before, checks = path.read_bytes(), path.with_name("checkpoint.json")
        path.write_bytes(after := before.replace(f"{Path.cwd()}/".encode(), b""))
        checks.write_text(checks.read_text().replace(str(zlib.crc32(before)), str(zlib.crc32(after))))
    for path in Path().rglob("run.json"):
        manifest = json.loads(path.read_text())
        for start in manifest["starts"]:
            start["packages"] = {name: start["packages"][name] for name in KEPT_PACKAGES}
        path.write_text(json.dumps(manifest, indent=1))
    for path in Path().rglob(".lock"):
        path.unlink()


if __name__ == "__main__":
    write_runs_and_datasets()
    write_parts()
    write_results()
    leave_out_this_machine()
