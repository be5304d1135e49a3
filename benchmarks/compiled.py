"""Time the compiled loop beside Rejax: `python benchmarks/compiled.py [WORKLOAD...]`.

The sides take turns, each in a new process with a cold compilation cache. Keep the machine otherwise idle.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from console import print_table, run_main
from peers import HERE, SAME_WORK, argument_parser, median, parse, rejax_variables, run_script
from processes import TROUPE, Figures, run_process, run_troupe, trained_parameters

from troupe.runtime.errors import import_extra


class Workload(NamedTuple):
    file: str
    seeds: int

    @property
    def path(self) -> Path:
        return HERE / "compiled_workloads" / f"{self.file}.yaml"


WORKLOADS = {
    "ppo-cartpole": Workload("ppo-cartpole", 1),
    "ppo-breakout": Workload("ppo-breakout", 1),
    "ppo-cartpole-8-seeds": Workload("ppo-cartpole", 8),
    "dqn-cartpole": Workload("dqn-cartpole", 1),
}
REJAX = {"turns": "Rejax", "vmap": "Rejax under vmap"}


def run_sweep(workload: Workload, first_seed: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        words = ("--config", workload.path, "--seed", first_seed, "--seeds", workload.seeds, "--out", folder)
        _, figures = run_process(TROUPE, "sweep", *words)
        files = sorted(Path(folder).rglob("summary.json"))
        runs = [json.loads(file.read_text()) for file in files]
        return figures | {
            "env_steps": sum(run["env_steps"] for run in runs),
            "learner_steps": sum(run["learner_steps"] for run in runs),
            "parameters": trained_parameters(files[0].parent),
            "eval_return": statistics.fmean(run["eval_return"] for run in runs),
        }


def measure(name: str, variables: dict[str, str], repeats: int) -> dict[str, list[Figures]]:
    workload = WORKLOADS[name]
    runs: dict[str, list[Figures]] = {side: [] for side in ["troupe", *(REJAX if workload.seeds > 1 else ["turns"])]}
    for seed in range(0, repeats * workload.seeds, workload.seeds):
        for side, done in runs.items():
            if side in REJAX:
                arguments = (side, str(workload.seeds))
                done.append(
                    run_script(
                        sys.executable, "rejax_peer.py", *arguments, workload=workload.path, seed=seed, **variables
                    )
                )
            elif workload.seeds > 1:
                done.append(run_sweep(workload, seed))
            else:
                done.append(run_troupe("--config", workload.path, "--seed", seed))
            print(name, side, json.dumps(done[-1]), file=sys.stderr, flush=True)
    for key in SAME_WORK:
        counts = {side: sorted({figures[key] for figures in done}) for side, done in runs.items()}
        if len({count for each in counts.values() for count in each}) > 1:
            raise SystemExit(f"{name} is not the same work on every side. Its {key}: {counts}")
    return runs


def report(results: dict[str, dict[str, list[Figures]]]) -> None:
    sides, ratios = [], []
    for name, runs in results.items():
        workload = WORKLOADS[name]
        measured = "process_seconds" if workload.seeds > 1 else "train_seconds"
        for side, done in runs.items():
            spreads = [spread(done, key) for key in ("train_seconds", "process_seconds")]
            returns = ", ".join(f"{figures['eval_return']:.0f}" for figures in done)
            sides.append([name, REJAX.get(side, "Troupe"), *spreads, f"{median(done, 'megabytes'):,.0f}", returns])
        ratio = min(median(runs[side], measured) for side in runs if side in REJAX) / median(runs["troupe"], measured)
        work = " / ".join(f"{runs['troupe'][0][key]:,}" for key in SAME_WORK)
        ratios.append([name, work, "whole process" if workload.seeds > 1 else "training", f"{ratio:.2f}"])
    print_table("workload | side | compiling and training, s | whole process, s | peak MB | final returns", sides)
    print_table("workload | steps / updates / parameters | compared | times as fast as Rejax", ratios)


def spread(runs: list[Figures], key: str) -> str:
    seconds = [figures[key] for figures in runs if key in figures]
    return f"{median(runs, key):.1f} ({min(seconds):.1f} to {max(seconds):.1f})" if seconds else ""


def main() -> None:
    parser = argument_parser(__doc__, list(WORKLOADS), "rejax")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parse(parser)
    import_extra("gymnax", "gymnax", "this benchmark")
    variables = rejax_variables(arguments.peers)
    report({name: measure(name, variables, arguments.repeats) for name in arguments.workloads})


if __name__ == "__main__":
    run_main(main)
