"""Train Stable-Baselines3 with its defaults on a held-out task, and write the result as JSON. suite.py calls this.

It runs in the peers' own environment, so it cannot import Troupe: `suite_peer.py AGENT TASK SEED FILE`.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import gymnasium
import minigrid.wrappers
import stable_baselines3
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from suite_tasks import HELD_OUT, STEPS, Task


def make(task: Task) -> gymnasium.Env:
    if ":" in task.env:
        module, name = task.env.split(":")
        return getattr(importlib.import_module(module), name)(**task.env_args)
    env = gymnasium.make(task.env)
    if task.env.startswith("MiniGrid"):  # It cannot read the mission, and would take the grid for a picture.
        return gymnasium.wrappers.FlattenObservation(minigrid.wrappers.ImgObsWrapper(env))
    return env


def main(agent: str, name: str, seed: int, out: Path) -> None:
    torch.set_num_threads(1)
    task, started = next(each for each in HELD_OUT if each.name == name), time.monotonic()
    model = getattr(stable_baselines3, agent.upper())("MlpPolicy", make(task), seed=seed).learn(STEPS[agent])
    seconds, env = time.monotonic() - started, make(task)
    env.reset(seed=10_000 + seed)
    out.write_text(json.dumps({"return": float(evaluate_policy(model, env, 30, warn=False)[0]), "seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
