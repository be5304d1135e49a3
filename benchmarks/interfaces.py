"""Time each interface beside the work that it cannot avoid: `python benchmarks/interfaces.py [--only PART]`.

`steps` gives Troupe's cost for each step of an environment in training, without updates. `calls` times a loaded policy
and a loop of one's own, `workers` environments in subprocesses, and `commands` whole commands with a warm cache. Keep
the machine otherwise idle.
"""

import argparse
import contextlib
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import gymnasium
from console import print_table, run_main
from made_data import random_steps
from processes import TROUPE, run_process

from troupe.agents import build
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


def micros_spent(settings: dict[str, Any]) -> list[float]:
    """Trains, and returns the µs that a step spends in the environment, in acting and in replay, once compiled."""
    with tempfile.TemporaryDirectory() as out:
        train(**settings, out=out, quiet=True, eval_every=0, eval_episodes=0, log_every=settings["steps"] // 4)
        first, *_, last = read_rows(Path(out) / "metrics.jsonl")
    seconds = (last[f"time/{work}"] - first[f"time/{work}"] for work in ("environment", "acting", "replay"))
    return [1e6 * each / (last["steps"] - first["steps"]) for each in seconds]


def time_steps() -> None:
    sys.path.append(str(EXAMPLES))
    rows = []
    for name, settings in TRAINING.items():
        spent = micros_spent(settings)
        bare = 1e6 * bare_seconds(settings["env"])
        rows.append([name, settings["env"], *(f"{each:.1f}" for each in (bare, sum(spent) - bare, *spent))])
    print_table("run | task | its own µs a step | Troupe adds | environment | acting | replay", rows)


def time_calls() -> None:
    env = gymnasium.make("Pendulum-v1")
    parts, (observation, _) = build("ppo", env), env.reset(seed=0)
    learner = parts.learner(table := parts.table())
    policy, actor = parts.policy(learner), parts.actor(learner, table)
    calls = {
        "`policy(observation)`": lambda: policy(observation),
        "the same with `sample=True`": lambda: policy(observation, sample=True),
        "`select_action` and `observe`": lambda: (
            actor.select_action(observation),
            actor.observe(observation, 0.0, False, False),
        ),
    }
    rows = [[name, f"{1e3 * min(timeit.repeat(call, number=1000)):.0f}"] for name, call in calls.items()]
    print_table("call | µs", rows)


class Busy(gymnasium.Wrapper):
    """Pendulum, which computes for longer so that a step takes `micros`."""

    def __init__(self, micros: float) -> None:
        super().__init__(gymnasium.make("Pendulum-v1", disable_env_checker=True))
        self._seconds = micros / 1e6

    def step(self, action: Any) -> Any:
        until, result = time.perf_counter() + self._seconds, self.env.step(action)
        while time.perf_counter() < until:
            pass
        return result


def time_workers() -> None:
    def micros_of_a_batch(count: int, micros: int, workers: int) -> float:
        settings = {"env": "interfaces:Busy", "env_args": {"micros": micros}, "num_envs": count, "env_workers": workers}
        return count * sum(micros_spent(_ONE_EPOCH | settings | {"steps": 4096 * count, "sequence_length": 256}))

    rows = [
        [count, micros, *(f"{micros_of_a_batch(count, micros, workers):,.0f}" for workers in (0, 2))]
        for count, micros in ((2, 50), (2, 100), (8, 10), (8, 20), (8, 50), (64, 10))
    ]
    print_table("environments | µs a step | µs a step of the batch, without workers | with two", rows)


def time_commands() -> None:
    def seconds_of(*command: Any) -> float:
        return run_process(*command, variables={"TROUPE_CACHE": "cache"})[1]["process_seconds"]

    def troupe(words: str) -> float:
        return min(seconds_of(TROUPE, *words.format(turn).split()) for turn in range(2))

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        random_steps("million.npz", 1_000_000)
        troupe("train ppo --env Pendulum-v1 --steps 8192 --seed {0} --out ppo{0}")
        troupe("train dqn --env CartPole-v1 --steps 300000 --samples-per-insert 0.1 --replay-size 300000 --out dqn{}")
        start = min(seconds_of(sys.executable, "-c", "import jax, gymnasium; jax.devices()") for _ in range(2))
        reading = seconds_of(sys.executable, "-c", "import jax, numpy; jax.devices(); dict(numpy.load('million.npz'))")
        step = bare_seconds("Pendulum-v1")
        commands = {
            "train ppo --env CartPole-v1 --steps 1024 --eval-episodes 0 --out first{}": start,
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


def main() -> None:
    parts = {"steps": time_steps, "calls": time_calls, "workers": time_workers, "commands": time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        parts[part]()


if __name__ == "__main__":
    run_main(main)
