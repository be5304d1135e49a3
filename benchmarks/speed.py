"""Time each workload in Troupe, Stable-Baselines3 and SBX: `python benchmarks/speed.py [WORKLOAD...]`.

The sides take turns, each in a new process with a cold compilation cache. Keep the machine otherwise idle.
"""

import argparse
import json
import statistics
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

from console import print_table, run_main
from processes import Figures, run_process, run_troupe

from troupe.configs.layers import file_layers, settle
from troupe.configs.settings import values_of
from troupe.configs.yaml_text import read_mapping
from troupe.runtime.cache import cache_folder

HERE = Path(__file__).parent
WORKLOADS = {path.stem: path for path in sorted((HERE / "workloads").glob("*.yaml"))}
SIDES = {"memory": "Troupe", "reverb": "Troupe on reverb", "sb3": "Stable-Baselines3", "sbx": "SBX"}
SAME_WORK = ("env_steps", "learner_steps", "parameters")


def peers_python(folder: Path, requirements: str = "peer-requirements.txt") -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", "-r", HERE / requirements], check=True, timeout=3600)
    return python


def settings_in(workload: Path) -> dict[str, Any]:
    run, config = settle(read_mapping(workload)["agent"], file_layers(workload))
    return values_of(run) | values_of(config)


def run_script(python: Path | str, script: str, *arguments: str, workload: Path, seed: int) -> Figures:
    settings = settings_in(workload) | {"seed": seed}
    text, figures = run_process(python, HERE / script, *arguments, json.dumps(settings))
    return figures | json.loads(next(line for line in text.splitlines() if line.startswith("{")))


def measure(workload: Path, peers: Path, repeats: int) -> dict[str, list[Figures]]:
    runs: dict[str, list[Figures]] = {side: [] for side in [*SIDES, "floor"]}
    for seed in range(repeats):
        for side in runs:
            if side in ("memory", "reverb"):
                figures = run_troupe("--config", workload, "--replay", side, "--seed", seed)
            elif side == "floor":
                figures = run_script(sys.executable, "floor.py", workload=workload, seed=seed)
            else:
                figures = run_script(peers, "peer.py", side, workload=workload, seed=seed)
            runs[side].append(figures)
            print(workload.stem, side, json.dumps(figures), file=sys.stderr, flush=True)
    for key in SAME_WORK:
        counts = {side: sorted({figures[key] for figures in runs[side]}) for side in SIDES}
        if len({count for each in counts.values() for count in each}) > 1:
            raise SystemExit(f"{workload.stem} is not the same work on every side. Its {key}: {counts}")
    return runs


def median(runs: list[Figures], key: str) -> float:
    return statistics.median(figures[key] for figures in runs)


def report(results: dict[str, dict[str, list[Figures]]]) -> None:
    sides, ratios = [], []
    for name, runs in results.items():
        loop = {side: median(runs[side], "train_seconds") for side in SIDES}
        for side, label in SIDES.items():
            seconds = [figures["train_seconds"] for figures in runs[side]]
            whole, memory = median(runs[side], "process_seconds"), median(runs[side], "megabytes")
            returns = ", ".join(f"{figures['eval_return']:.0f}" for figures in runs[side])
            spread = f"{loop[side]:.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
            sides.append([name, label, spread, f"{whole:.1f}", f"{memory:,.0f}", returns])
        work, (update, action, step) = (
            runs["memory"][0],
            (median(runs["floor"], k) for k in ("update", "action", "step")),
        )
        batch_steps = work["env_steps"] / settings_in(WORKLOADS[name])["num_envs"]
        floor = work["learner_steps"] * update + batch_steps * (action + step)
        compiled = median(runs["memory"], "seconds_per_update") * work["learner_steps"]
        ratios.append(
            [
                name,
                " / ".join(f"{work[key]:,}" for key in SAME_WORK),
                f"{min(loop['sb3'], loop['sbx']) / loop['memory']:.1f}",
                f"{loop['reverb'] / loop['memory']:.2f}",
                " / ".join(f"{1e6 * seconds:.0f}" for seconds in (update, action, step)),
                f"{compiled:.1f} / {floor:.1f} = {compiled / floor:.2f}",
            ]
        )
    print_table("workload | side | training loop, s | whole process, s | peak MB | final returns", sides)
    print_table(
        "workload | steps / updates / parameters | times as fast as the faster peer | reverb over memory | "
        "bare update / action / step, µs | Troupe once compiled / floor, s",
        ratios,
    )


def parse_arguments(description: str | None, workloads: list[str], peers: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", default=workloads, help=", ".join(workloads))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=cache_folder() / peers, help="the peers' virtual environment")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.workloads) - set(workloads)):
        parser.error(f"there is no workload '{unknown[0]}'. There are {', '.join(workloads)}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")
    return arguments


def main() -> None:
    arguments = parse_arguments(__doc__, list(WORKLOADS), "peers")
    python = peers_python(arguments.peers)
    report({name: measure(WORKLOADS[name], python, arguments.repeats) for name in arguments.workloads})


if __name__ == "__main__":
    run_main(main)
