"""Compare off-policy settings on tasks that have no preset: `python benchmarks/defaults.py [AGENT...]`.

The networks are small and the runs short, so that the table takes about an hour. Runs are kept in --out, as those of
scores.py are.
"""

import argparse
import statistics
from pathlib import Path

from console import print_table, run_main
from score_rows import Row
from scores import group_of, measure_rows

from troupe.runtime.errors import TroupeError
from troupe.runtime.xla.threads import use_one_thread

_SMALL = {"steps": 40_000, "num_envs": 8, "hidden_sizes": [64, 64], "eval_episodes": 30}
_CONTINUOUS = _SMALL | {"batch_size": 128, "samples_per_insert": 48}
_PLAIN = {"normalization": "none", "n_step": 1, "normalize_observations": False}
_CHANGES = {
    "plain": {},
    "layer norm": {"normalization": "layer"},
    "3 steps": {"n_step": 3},
    "normalised": {"normalize_observations": True},
    "all three": {"normalization": "layer", "n_step": 3, "normalize_observations": True},
}
_CONTROL = ("Hopper-v5", "Reacher-v5", "LunarLanderContinuous-v3")
TASKS = {
    "dqn": (("CartPole-v0", "MountainCar-v0"), _SMALL),
    "td3": (_CONTROL, _CONTINUOUS),
    "sac": (_CONTROL, _CONTINUOUS),
}


def rows_of(agent: str, env: str) -> list[Row]:
    settings = TASKS[agent][1] | _PLAIN
    return [Row(agent, env, name, settings | change, seeds=3) for name, change in _CHANGES.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    arguments = parser.parse_args()
    if unknown := set(arguments.agents) - TASKS.keys():
        raise TroupeError(f"no tasks for '{unknown.pop()}'. The agents are {', '.join(TASKS)}.")
    use_one_thread()
    lines = {(agent, env): rows_of(agent, env) for agent in arguments.agents for env in TASKS[agent][0]}
    measure_rows([row for rows in lines.values() for row in rows], arguments.out)

    def cell(row: Row) -> str:
        scores = group_of(row, arguments.out).scores
        return f"{statistics.mean(scores):,.0f} ({min(scores):,.0f} to {max(scores):,.0f})"

    heading = " | ".join(["agent", "environment", *_CHANGES])
    print_table(heading, [[*line, *map(cell, rows)] for line, rows in lines.items()])


if __name__ == "__main__":
    run_main(main)
