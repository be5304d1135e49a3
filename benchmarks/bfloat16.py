"""Compare float32 and bfloat16 products: `python benchmarks/bfloat16.py [--only PART]`, on a CPU with `avx512_bf16`.

`speed` needs an idle machine. `scores` takes about half a core-hour, and keeps its runs in --out, as scores.py does.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from console import print_table, run_main
from made_data import random_steps
from processes import run_troupe
from score_rows import Row
from scores import group_of, measure_rows

from troupe.networks.precision import cpu_has_bfloat16
from troupe.runtime.errors import TroupeError
from troupe.runtime.xla.threads import use_one_thread

_PENDULUM = {"preset": "none", "steps": 20_000, "num_envs": 4, "hidden_sizes": [256, 256], "discount": 0.98}
_PENDULUM |= {"normalize_observations": False, "normalize_rewards": False}
_TD3 = {"normalization": "none", "samples_per_insert": 96, "updates_per_call": 24, "target_rate": 0.01}
_SAC = {"samples_per_insert": 128, "updates_per_call": 32, "learning_rate": 5e-3, "target_rate": 0.03}
_SAC |= {"initial_temperature": 0.2, "random_steps": 400, "min_replay_size": 400}
TASKS = {
    ("td3", "Pendulum-v1"): _PENDULUM | _TD3,
    ("sac", "Pendulum-v1"): _PENDULUM | _SAC,
    ("dqn", "LunarLander-v3"): {},
    ("sac", "HalfCheetah-v5"): {},
}
PRODUCTS = ("float32", "auto")


def compare_speeds(_: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        random_steps(data := Path(folder, "noise.npz"), 100_000)
        runs = {
            "BC, offline": ("bc", "--dataset", data, "--steps", 8000, "--log-every", 1000),
            "IQL, offline": ("iql", "--dataset", data, "--steps", 2400, "--log-every", 300),
            "TD3": ("td3", "--env", "MountainCarContinuous-v0", "--steps", 4000, "--log-every", 500, "--eval-every", 0),
        }
        rows = []
        for name, words in runs.items():
            exact, rounded = (1 / run_troupe(*words, "--products", each)["seconds_per_step"] for each in PRODUCTS)
            rows.append([name, f"{exact:,.0f}", f"{rounded:,.0f}", f"{rounded / exact:.2f}"])
    print_table("agent | updates a second, float32 | bfloat16 | times as fast", rows)


def compare_scores(out: Path) -> None:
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


def main() -> None:
    parts = {"speed": compare_speeds, "scores": compare_scores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("runs/bfloat16"))
    arguments = parser.parse_args()
    if not cpu_has_bfloat16():
        raise TroupeError("this CPU has no avx512_bf16, so every run would use float32.")
    for part in [arguments.only] if arguments.only else parts:
        parts[part](arguments.out)


if __name__ == "__main__":
    run_main(main)
