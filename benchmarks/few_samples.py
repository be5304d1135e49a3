"""Measure `auto` on 100k steps of six tasks of dm_control: `python benchmarks/few_samples.py [TASK...]`.

Each action is held for two steps, so the agent takes 50k. Runs are kept in --out, as those of scores.py are.
"""

import argparse
import json
import statistics
from pathlib import Path

from console import print_table, run_main
from score_rows import Row
from scores import measure_rows

from troupe.runtime.xla.threads import use_one_thread

TASKS = ("cartpole-swingup", "cheetah-run", "walker-walk", "reacher-easy", "finger-spin", "ball_in_cup-catch")
_SETTINGS = {"steps": 50_000, "env_args": {"action_repeat": 2}, "eval_episodes": 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/few-samples"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"there is no task '{unknown.pop()}'. There are {', '.join(TASKS)}.")
    use_one_thread()
    rows = [Row("auto", f"dm_control/{task}", settings=_SETTINGS, seeds=arguments.seeds) for task in arguments.tasks]
    measure_rows(rows, arguments.out)

    def mean(row: Row, key: str) -> float:
        files = (arguments.out / row.name / f"seed-{seed}" / "summary.json" for seed in range(row.seeds))
        return statistics.mean(json.loads(file.read_text())[key] for file in files)

    figures = {key: [mean(row, key) for row in rows] for key in ("eval_return", "train_seconds")}
    lines = [[key, *(f"{each:.0f}" for each in [*values, statistics.mean(values)])] for key, values in figures.items()]
    print_table(" | ".join(["", *arguments.tasks, "mean"]), lines)


if __name__ == "__main__":
    run_main(main)
