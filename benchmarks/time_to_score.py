"""Whole-process seconds until an evaluation reaches a score: `python benchmarks/time_to_score.py [TASK...]`.

Troupe has its preset, and the peers RL Baselines3 Zoo's settings. Each run is a new process with a cold compilation
cache. Keep the machine otherwise idle.
"""

import json
import math
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from console import print_table, run_main
from peers import HERE, PEERS, argument_parser, parse, peers_python
from processes import Figures, OutOfTimeError, json_in, run_process, run_troupe


class Task(NamedTuple):
    agent: str
    env: str
    score: int
    eval_every: int
    episodes: int
    seeds: int
    threads: int  # with which the peers are fastest


TASKS = {
    "dqn-lunarlander": Task("dqn", "LunarLander-v3", 200, 10_000, 10, seeds=5, threads=1),
    "ppo-lunarlander": Task("ppo", "LunarLander-v3", 200, 25_000, 10, seeds=5, threads=1),
    "sac-pendulum": Task("sac", "Pendulum-v1", -200, 1000, 10, seeds=5, threads=2),
    "sac-halfcheetah": Task("sac", "HalfCheetah-v5", 5000, 10_000, 5, seeds=3, threads=2),
}


def run_ours(task: Task, seed: int) -> Figures:
    evaluation = ("--target-return", task.score, "--eval-every", task.eval_every, "--eval-episodes", task.episodes)
    return run_troupe(task.agent, "--env", task.env, "--seed", seed, *evaluation)


def run_peer(python: Path, peer: str, task: Task, seed: int, limit: float) -> Figures:
    settings = json.dumps(task._asdict() | {"seed": seed})
    try:
        text, figures = run_process(python, HERE / "zoo_peer.py", peer, task.threads, settings, limit=limit)
    except OutOfTimeError as stopped:
        return {"reached_target": False, "stopped_at": limit, "output": stopped.output.splitlines()[-3:]}
    return figures | json_in(text)


def seconds_of(run: Figures) -> float:
    return run["process_seconds"] if run["reached_target"] else math.inf


def median_seconds(runs: list[Figures]) -> float:
    return statistics.median(map(seconds_of, runs))


def measure(name: str, python: Path, patience: float) -> dict[str, list[Figures]]:
    task, runs = TASKS[name], {side: [] for side in ("troupe", *PEERS)}
    for side, own in runs.items():
        limit = math.inf if side == "troupe" else patience * median_seconds(runs["troupe"])
        for seed in range(task.seeds):
            own.append(run_ours(task, seed) if side == "troupe" else run_peer(python, side, task, seed, limit))
            print(name, side, json.dumps(own[-1]), file=sys.stderr, flush=True)
            if sum("stopped_at" in run for run in own) > task.seeds / 2:
                break  # the median is past the limit, whatever the other seeds do
    return runs


def describe(run: Figures) -> str:
    if run["reached_target"]:
        return f"{run['process_seconds']:.0f} ({run['env_steps'] / 1000:.0f}k)"
    return f"over {run['stopped_at']:.0f}" if "stopped_at" in run else "never"


def main() -> None:
    parser = argument_parser(__doc__, list(TASKS), "peers")
    parser.add_argument("--patience", type=float, default=math.inf, help="stop a peer at this many times our median")
    arguments = parse(parser)
    if not arguments.patience >= 1:
        parser.error("--patience must be at least 1.")
    python, rows = peers_python(arguments.peers), []
    for name in arguments.workloads:
        runs, task = measure(name, python, arguments.patience), TASKS[name]
        ours, theirs = median_seconds(runs["troupe"]), min(median_seconds(runs[peer]) for peer in PEERS)
        was_stopped = any("stopped_at" in run for peer in PEERS for run in runs[peer])
        unknown = f"over {arguments.patience:g}" if was_stopped else "no peer reached it"
        ratio = f"{theirs / ours:.1f}" if math.isfinite(theirs) else unknown
        each = ["; ".join(map(describe, own)) for own in runs.values()]
        rows.append([f"{task.agent}, {task.env}, {task.score:,}", *each, ratio if math.isfinite(ours) else "none"])
    print_table(f"task and score | Troupe | {' | '.join(PEERS.values())} | times as fast as the faster peer", rows)


if __name__ == "__main__":
    run_main(main)
