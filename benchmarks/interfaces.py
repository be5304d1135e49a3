"""Time each interface beside the work that it cannot avoid: `python benchmarks/interfaces.py [--only PART]`.

`steps` gives Troupe's cost for each step of an environment in training, without updates. `commands` times whole
commands with a warm cache. Keep the machine otherwise idle.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from console import print_table, run_main
from processes import TROUPE, run_process

from troupe.environments.suites.sources import EnvironmentSource
from troupe.experiments import train
from troupe.experiments.storage.logs import read_rows

EXAMPLES = Path(__file__).parents[1] / "examples"
_ONE_EPOCH = {"agent": "ppo", "epochs": 1, "minibatches": 1, "sequence_length": 32, "num_envs": 8}
_GOALS = {"agent": "dqn", "env": "bit_flipping:BitFlipping", "samples_per_insert": 1, "num_envs": 8, "overlap": False}
TRAINING: dict[str, dict[str, Any]] = {
    "1 environment": _ONE_EPOCH | {"env": "CartPole-v1", "num_envs": 1, "sequence_length": 256, "steps": 20_000},
    "8 environments": _ONE_EPOCH | {"env": "CartPole-v1", "steps": 60_000},
    "1,024 environments": _ONE_EPOCH | {"env": "CartPole-v1", "num_envs": 1024, "steps": 200_000},
    "LSTM core": _ONE_EPOCH | {"env": "CartPole-v1", "core": "lstm", "steps": 40_000},
    "transformer core": _ONE_EPOCH | {"env": "CartPole-v1", "core": "transformer", "steps": 20_000},
    "`Tuple` of categories": _ONE_EPOCH | {"env": "Blackjack-v1", "steps": 20_000},
    "action mask in `info`": _ONE_EPOCH | {"env": "Taxi-v4", "steps": 30_000},
    "`Dict` observations": _GOALS | {"hindsight": 0, "steps": 30_000},
    "hindsight": _GOALS | {"hindsight": 4, "steps": 30_000},
    "PettingZoo, 2 in turn": _ONE_EPOCH | {"env": "pettingzoo/classic/tictactoe-v3", "steps": 8000},
    "PettingZoo, 3 at once": _ONE_EPOCH | {"env": "pettingzoo/mpe/simple_spread-v4", "steps": 4000},
}


def bare_seconds(name: str, steps: int = 3000) -> float:
    """Returns the seconds of a step in the environment's own plain loop, with its resets but not its actions' draws."""
    env, seconds = EnvironmentSource(name).instantiate(0), 0.0
    is_over = True
    for _ in range(steps):
        started = time.perf_counter()
        if is_over:
            first = env.reset()
            info = first[1] if first else {}
        if hasattr(env, "agent_iter"):
            observation, _, terminated, truncated, _ = env.last()
            space, mask = env.action_space(env.agent_selection), observation["action_mask"]
        seconds += time.perf_counter() - started
        if isinstance(env, gymnasium.Env):
            action = env.action_space.sample(info.get("action_mask"))
        elif hasattr(env, "agent_iter"):
            action = None if terminated or truncated else space.sample(mask)
        else:
            action = {agent: env.action_space(agent).sample() for agent in env.agents}
        started = time.perf_counter()
        result = env.step(action)
        seconds += time.perf_counter() - started
        is_over, info = (any(result[2:4]), result[4]) if isinstance(env, gymnasium.Env) else (not env.agents, {})
    return seconds / steps


def time_steps() -> None:
    sys.path.append(str(EXAMPLES))
    rows = []
    for name, settings in TRAINING.items():
        with tempfile.TemporaryDirectory() as out:
            train(**settings, out=out, quiet=True, eval_every=0, eval_episodes=0, log_every=settings["steps"] // 4)
            first, *_, last = read_rows(Path(out) / "metrics.jsonl")
        spent = [
            1e6 * (last[f"time/{work}"] - first[f"time/{work}"]) / (last["steps"] - first["steps"])
            for work in ("environment", "acting", "replay")
        ]
        bare = 1e6 * bare_seconds(settings["env"])
        rows.append([name, settings["env"], *(f"{each:.1f}" for each in (bare, sum(spent) - bare, *spent))])
    print_table("run | task | its own µs a step | Troupe adds | environment | acting | replay", rows)


def time_commands() -> None:
    def seconds_of(*command: Any) -> float:
        return run_process(*command, variables={"TROUPE_CACHE": "cache"})[1]["process_seconds"]

    def troupe(words: str) -> float:
        return min(seconds_of(TROUPE, *words.format(turn).split()) for turn in range(2))

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_dataset("million.npz", 1_000_000)
        troupe("train ppo --env Pendulum-v1 --steps 8192 --seed {0} --out ppo{0}")
        troupe("train dqn --env CartPole-v1 --steps 300000 --samples-per-insert 0.1 --replay-size 300000 --out dqn{}")
        start = min(seconds_of(sys.executable, "-c", "import jax, gymnasium; jax.devices()") for _ in range(2))
        reading = seconds_of(sys.executable, "-c", "import jax, numpy; jax.devices(); dict(numpy.load('million.npz'))")
        step = bare_seconds("Pendulum-v1")
        commands = {
            "eval ppo0 --episodes 1": start + 200 * step,
            "eval ppo0 --episodes 1000": start + 200_000 * step,
            "record ppo0 --episodes 1000 --dataset played{}.npz": start + 200_000 * step,
            "export ppo0 --out policy{}.onnx": start,
            "export ppo0 --out policy{}.jax": start,
            "compare ppo0 ppo1": 0.0,
            "resume dqn{} --steps 300100": start,
            "train bc --dataset million.npz --steps 50 --out bc{}": reading,
        }
        rows = []
        for words, least in commands.items():
            seconds = troupe(words)
            rows.append(
                [f"`{words.replace('{}', '')}`", *(f"{each:.1f}" for each in (seconds, least, seconds - least))]
            )
    print_table("command | seconds | starting JAX, and the steps or the file | Troupe adds", rows)


def write_dataset(path: str, steps: int) -> None:
    random = np.random.default_rng(0)
    observations = random.normal(size=(steps + 1, 17)).astype(np.float32)
    np.savez(
        path,
        observations=observations[:-1],
        actions=random.uniform(-1, 1, (steps, 6)).astype(np.float32),
        rewards=random.normal(size=steps).astype(np.float32),
        next_observations=observations[1:],
        terminals=np.zeros(steps, bool),
        timeouts=np.arange(steps) % 1000 == 999,
    )


def main() -> None:
    parts = {"steps": time_steps, "commands": time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        parts[part]()


if __name__ == "__main__":
    run_main(main)
