"""Whether time per step and memory hold at ten times the steps and replay size: `python benchmarks/scaling.py`."""

import argparse

from console import print_table, run_main
from processes import run_troupe

# Few updates for each step, so that replay's share of the time is large.
DQN = ("dqn", "--env", "CartPole-v1", "--samples-per-insert", 8, "--eval-every", 0, "--log-every", 2000)
SIZES = ((50_000, 50_000), (500_000, 50_000), (500_000, 500_000))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for back_end in ("memory", "reverb"):
        for steps, size in SIZES:
            run = run_troupe(*DQN, "--replay", back_end, "--steps", steps, "--replay-size", size)
            costs = [f"{1e6 * run['seconds_per_step']:.0f}", f"{run['megabytes']:,.0f}"]
            rows.append([f"`{back_end}`", f"{steps:,}", f"{size:,}", *costs])
    print_table("replay | steps | replay size | µs a step | peak MB", rows)


if __name__ == "__main__":
    run_main(main)
