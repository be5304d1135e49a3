"""The speed of 100,000 steps of Pong with each Atari preset: `python benchmarks/atari.py [AGENT...]`."""

import argparse

from console import print_table, run_main
from processes import run_troupe

PONG = ("--env", "ALE/Pong-v5", "--steps", 100_000, "--eval-every", 0, "--eval-episodes", 1)
AGENTS: dict[str, list[str]] = {"dqn": [], "ppo": [], "impala": ["--actors", "2"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(AGENTS), help=", ".join(AGENTS))
    agents = parser.parse_args().agents
    for agent in set(agents) - set(AGENTS):
        parser.error(f"there is no agent '{agent}' here. There are {', '.join(AGENTS)}.")
    rows = []
    for agent in agents:
        flags = AGENTS[agent]
        run = run_troupe(agent, *flags, *PONG)
        speeds = [f"{run['env_steps'] / run['train_seconds']:,.0f}", f"{1 / run['seconds_per_step']:,.0f}"]
        rows.append([" ".join([agent, *flags]), f"{run['learner_steps']:,}", *speeds, f"{run['megabytes']:,.0f}"])
    print_table("agent | updates | steps/s overall | steps/s while learning | peak MB", rows)


if __name__ == "__main__":
    run_main(main)
