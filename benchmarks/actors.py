"""How throughput grows with actors, on an environment that sleeps 5 ms a step: `python benchmarks/actors.py [N]`.

Each IMPALA actor steps N environments in turn, by default its usual 16. The speed is taken over the second half
of the run, when all actors are up.
"""

import argparse
import tempfile
import time
from typing import Any

import gymnasium
from console import run_main

from troupe.experiments import train
from troupe.experiments.storage.logs import read_rows


class Sleepy(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def steps_per_second(actors: int, steps: int, num_envs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"num_envs": num_envs, "batch_size": 16, "eval_every": 0, "eval_episodes": 1, "eval_max_steps": 100}
        result = train("impala", Sleepy, actors=actors, steps=steps, out=folder, quiet=True, **settings)
        rows = list(read_rows(result.folder / "metrics.jsonl"))
    first, last = rows[len(rows) // 2], rows[-2]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("num_envs", metavar="N", nargs="?", type=int, default=16)
    count = parser.parse_args().num_envs
    one, many = steps_per_second(1, 2500, count), steps_per_second(16, 80_000, count)
    print(f"1 actor: {one:.0f} steps/s; 16 actors: {many:.0f} steps/s; {many / one:.1f} times")


if __name__ == "__main__":
    run_main(main)
