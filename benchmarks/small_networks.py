"""Time small networks beside RLtools: `python benchmarks/small_networks.py [WORKLOAD...]`.

RLtools compiles its trainer with g++, for about 15 s, so each side first runs once to fill its cache. They then take
turns, each in a new process. Keep the machine otherwise idle.
"""

import tempfile
from pathlib import Path

from console import print_table, run_main
from peers import HERE, argument_parser, median, parse, peers_python, run_script
from processes import Figures, run_troupe

WORKLOADS = {path.stem: path for path in sorted((HERE / "small_workloads").glob("*.yaml"))}


def measure(workload: Path, python: Path, repeats: int) -> tuple[list[Figures], list[Figures]]:
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as cache:
        for seed in (0, *range(repeats)):
            ours.append(run_troupe("--config", workload, "--seed", seed, variables={"TROUPE_CACHE": cache}))
            # On two cores, RLtools is fastest with one thread.
            theirs.append(run_script(python, "rltools_peer.py", workload=workload, seed=seed, MKL_NUM_THREADS="1"))
    return ours[1:], theirs[1:]


def main() -> None:
    parser = argument_parser(__doc__, list(WORKLOADS), "peers")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parse(parser)
    python, rows = peers_python(arguments.peers), []
    for name in arguments.workloads:
        ours, theirs = sides = measure(WORKLOADS[name], python, arguments.repeats)
        seconds = ("; ".join(f"{run['train_seconds']:.1f}" for run in side) for side in sides)
        ratios = (f"{median(theirs, key) / median(ours, key):.2f}" for key in ("train_seconds", "process_seconds"))
        rows.append([name, *seconds, *ratios, " / ".join(f"{median(side, 'eval_return'):.0f}" for side in sides)])
    print_table("workload | Troupe | RLtools | times as fast | the same, whole process | final returns", rows)


if __name__ == "__main__":
    run_main(main)
