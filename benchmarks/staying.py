"""Check that agents stay on a solved task: `python benchmarks/staying.py`.

Each trains on CartPole for ten times its preset's steps, and is evaluated 20 times. Runs are kept in --out, as those
of scores.py are.
"""

import argparse
import itertools
from pathlib import Path

from console import print_table, run_main
from score_rows import Row
from scores import measure_rows

from troupe.configs.layers import presets_of
from troupe.experiments.storage.logs import read_rows
from troupe.runtime.xla.threads import use_one_thread

ENV, SOLVED = "CartPole-v1", 475


def row_of(agent: str) -> Row:
    steps = 10 * int(presets_of(agent)[ENV]["steps"])
    settings = {"steps": steps, "eval_every": steps // 20, "eval_episodes": 20}
    return Row(agent, ENV, "ten times as long", settings, seeds=3)


def cell_of(run: Path) -> str:
    returns = [row["eval_return"] for row in read_rows(run / "metrics.jsonl") if "eval_return" in row]
    since = list(itertools.dropwhile(lambda value: value < SOLVED, returns))
    if not since:
        return "never solved"
    return f"{sum(value >= SOLVED for value in since)} of {len(since)}, {min(since):.0f}, {since[-1]:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/staying"))
    out = parser.parse_args().out
    use_one_thread()
    rows = [row_of(agent) for agent in ("dqn", "ppo", "impala", "vmpo")]
    measure_rows(rows, out)
    cells = [[cell_of(out / row.name / f"seed-{seed}") for seed in range(row.seeds)] for row in rows]
    print_table(
        "agent | steps | seed 0 | seed 1 | seed 2",
        [[row.agent, f"{row.settings['steps'] // 1000:,}k", *each] for row, each in zip(rows, cells, strict=True)],
    )


if __name__ == "__main__":
    run_main(main)
