"""Measure the two largest examples beside their baselines: `python benchmarks/example_agents.py`."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from console import print_table, run_main

from troupe.experiments import evaluate, load_dataset, train
from troupe.runtime.xla.threads import use_one_thread

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import dreamer
import flow_q_learning


def returns_of(seed: int) -> dict[str, float]:
    blind = dreamer.pendulum_without_speed
    runs = {
        "Flow Q-learning, 3,000 updates": flow_q_learning.main(seed=seed),
        "the world model, 3,000 steps": dreamer.main(seed=seed),
        "SAC with a GRU, 6,000 steps": train("sac", blind, core="gru", steps=6000, seed=seed, quiet=True),
    }
    data = statistics.mean(float(each.rewards.sum()) for each in load_dataset("wandering.npz").episodes)
    return {"the wanderer's data": data} | {name: evaluate(run, episodes=100).mean_return for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    use_one_thread()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = [returns_of(seed) for seed in seeds]
    columns = {name: [each[name] for each in results] for name in results[0]}
    rows = [
        [name, f"{statistics.median(own):.1f}", "; ".join(map("{:.1f}".format, own))] for name, own in columns.items()
    ]
    print_table("agent | median return | each seed", rows)


if __name__ == "__main__":
    run_main(main)
