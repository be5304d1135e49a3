"""Whether equal work learns equally well: `python benchmarks/parity.py [WORKLOAD...]`.

It takes the final returns of speed.py's workloads over more seeds. Nothing is timed, so runs go side by side.
"""

import functools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import scipy.stats
from console import print_table, run_main
from peers import PEERS, argument_parser, parse, peers_python
from speed import SIDES, WORKLOADS, run_side

from troupe.runtime.xla.threads import usable_cores


def main() -> None:
    parser = argument_parser(__doc__, [name for name in WORKLOADS if "pong" not in name], "peers")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--peer", choices=PEERS, default="sbx")
    arguments = parse(parser)
    python, rows = peers_python(arguments.peers), []
    with ThreadPoolExecutor(usable_cores()) as threads:
        for name in arguments.workloads:
            runs = [
                threads.map(functools.partial(run_side, name, side, python), range(arguments.repeats))
                for side in ("troupe", arguments.peer)
            ]
            returns = [[run["eval_return"] for run in own] for own in runs]
            each = [f"{statistics.mean(own):.0f}: " + "; ".join(f"{score:.0f}" for score in own) for own in returns]
            rows.append([name, *each, f"{scipy.stats.mannwhitneyu(*returns).pvalue:.2f}"])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(f"workload | Troupe: mean, and each seed | {SIDES[arguments.peer]} | p", rows)


if __name__ == "__main__":
    run_main(main)
