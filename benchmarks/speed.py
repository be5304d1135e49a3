"""Time the same work in Troupe, Stable-Baselines3 and SBX: `python benchmarks/speed.py [WORKLOAD...]`.

The sides take turns, each in a new process with a cold compilation cache. Keep the machine otherwise idle.
"""

import json
import sys
from pathlib import Path

from console import print_table, run_main
from peers import HERE, PEERS, SAME_WORK, argument_parser, median, parse, peers_python, run_script
from processes import Figures, run_troupe

WORKLOADS = {path.stem: path for path in sorted((HERE / "workloads").glob("*.yaml"))}
# The peers that take part, and the threads with which each is fastest on two cores.
THREADS = {
    "dqn-cartpole": {"sb3": 1, "sbx": 1},
    "ppo-cartpole": {"sb3": 1, "sbx": 1},
    "ppo-halfcheetah": {"sb3": 1, "sbx": 1},
    "td3-pendulum": {"sb3": 2, "sbx": 2},
    "ppo-pong": {"sb3": 2},  # SBX cannot share one torso between policy and value
    "dqn-pong": {"sb3": 2},  # SBX takes ten times as long
}
SIDES = {"troupe": "Troupe", **PEERS}
_FAR_BEHIND = 1.25  # a peer that takes this much longer than the other is not run again

Runs = dict[str, list[Figures]]


def run_side(name: str, side: str, python: Path, seed: int) -> Figures:
    if side == "troupe":
        return run_troupe("--config", WORKLOADS[name], "--seed", seed)
    return run_script(python, "peer.py", side, THREADS[name][side], workload=WORKLOADS[name], seed=seed)


def measure(name: str, python: Path, repeats: int) -> Runs:
    runs: Runs = {side: [] for side in ("troupe", *THREADS[name])}
    for seed in range(repeats):
        for side, own in runs.items():
            if own and side != "troupe" and median(own, "train_seconds") > _FAR_BEHIND * faster_peer(runs):
                continue
            own.append(run_side(name, side, python, seed))
            print(name, side, json.dumps(own[-1]), file=sys.stderr, flush=True)
    for key in SAME_WORK:
        counts = {side: sorted({figures[key] for figures in own}) for side, own in runs.items()}
        if len({count for each in counts.values() for count in each}) > 1:
            raise SystemExit(f"{name} is not the same work on every side. Its {key}: {counts}")
    return runs


def faster_peer(runs: Runs, key: str = "train_seconds") -> float:
    return min(median(own, key) for side, own in runs.items() if side != "troupe")


def report(results: dict[str, Runs]) -> None:
    times, shares = [], []
    for name, runs in results.items():
        ours = runs["troupe"]
        each = ["; ".join(f"{run['train_seconds']:.1f}" for run in runs.get(side, ())) for side in SIDES]
        ratios = [f"{faster_peer(runs, key) / median(ours, key):.2f}" for key in ("train_seconds", "process_seconds")]
        times.append([name, " / ".join(f"{ours[0][key]:,}" for key in SAME_WORK), *each, *ratios])
        spent = (median(ours, f"time/{work}") for work in ("environment", "acting", "replay", "updates", "compiling"))
        memory = " / ".join(f"{median(own, 'megabytes'):,.0f}" for own in runs.values())
        shares.append([name, *(f"{seconds:.1f}" for seconds in spent), memory])
    sides = " | ".join(SIDES.values())
    print_table(f"workload | steps / updates / parameters | {sides} | ratio | ratio, whole process", times)
    print_table("workload | environment | acting | replay | updates | compiling | peak MB of each side", shares)


def main() -> None:
    parser = argument_parser(__doc__, list(WORKLOADS), "peers")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parse(parser)
    python = peers_python(arguments.peers)
    report({name: measure(name, python, arguments.repeats) for name in arguments.workloads})


if __name__ == "__main__":
    run_main(main)
