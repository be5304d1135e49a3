"""The speed of 100,000 steps of Pong with each Atari preset: `python benchmarks/atari.py [AGENT...]`."""

import sys

from processes import run_troupe
from tables import print_table

PONG = ("--env", "ALE/Pong-v5", "--steps", 100_000, "--eval-every", 0, "--eval-episodes", 1)

if __name__ == "__main__":
    rows = []
    for agent, *flags in (["dqn"], ["ppo"], ["impala", "--actors", "2"]):
        if sys.argv[1:] and agent not in sys.argv[1:]:
            continue
        run = run_troupe(agent, *flags, *PONG)
        speeds = [f"{run['env_steps'] / run['train_seconds']:,.0f}", f"{1 / run['seconds_per_step']:,.0f}"]
        rows.append([" ".join([agent, *flags]), f"{run['learner_steps']:,}", *speeds, f"{run['megabytes']:,.0f}"])
    print_table("agent | updates | steps/s overall | steps/s while learning | peak MB", rows)
