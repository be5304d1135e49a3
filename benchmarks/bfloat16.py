"""Compare scores with float32 and bfloat16 products: `python benchmarks/bfloat16.py`.

It takes about half a core-hour, on a CPU with `avx512_bf16`. Runs are kept in --out, as those of scores.py are.
"""

import argparse
import statistics
from pathlib import Path

from console import print_table, run_main
from score_rows import Row
from scores import group_of, measure_rows

from troupe.networks.precision import cpu_has_bfloat16
from troupe.runtime.errors import TroupeError
from troupe.runtime.xla.threads import use_one_thread

_WIDE = {"hidden_sizes": [256, 256]}  # The presets for Pendulum are too narrow for any product to be rounded.
TASKS = {
    ("td3", "Pendulum-v1"): _WIDE,
    ("sac", "Pendulum-v1"): _WIDE,
    ("dqn", "LunarLander-v3"): {},
    ("sac", "HalfCheetah-v5"): {},
}
PRODUCTS = ("float32", "auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/bfloat16"))
    out = parser.parse_args().out
    if not cpu_has_bfloat16():
        raise TroupeError("this CPU has no avx512_bf16, so every run would use float32.")
    use_one_thread()
    lines = {
        task: [Row(*task, products, settings | {"products": products}, seeds=5) for products in PRODUCTS]
        for task, settings in TASKS.items()
    }
    measure_rows([row for rows in lines.values() for row in rows], out)

    def cell(row: Row) -> str:
        scores = group_of(row, out).scores
        return f"**{statistics.median(scores):,.0f}**: " + "; ".join(f"{score:,.0f}" for score in scores)

    print_table("agent | environment | float32 | bfloat16", [[*task, *map(cell, rows)] for task, rows in lines.items()])


if __name__ == "__main__":
    run_main(main)
