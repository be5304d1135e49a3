"""What a step costs the busiest server and the learner's client, by shards: `python benchmarks/shards.py`.

One process inserts and samples at a run's pace, with the servers keeping it. Costs are CPU time, since a small
machine cannot give each shard a core.
"""

import argparse
import itertools
import time
from typing import NamedTuple

import numpy as np
import psutil
from console import print_table, run_main

from replay import CASES, Case, batches, plan_of
from troupe.replay import Uniform
from troupe.replay.reverb.hosts import OwnServers
from troupe.replay.reverb.server import Server

SECONDS = 8


class Load(NamedTuple):
    case: Case
    samples_per_insert: int
    items_per_call: int


LOADS = [Load(CASES[0], 32, 2048), Load(CASES[1], 8, 256)]  # DQN's, by default and on Atari


def microseconds_per_step(load: Load, shards: int) -> list[float]:
    """Of the busiest server, of all servers, and of the client's sampling and inserting."""
    plan, observations = plan_of(load.case, Uniform(100_000, 64, load.samples_per_insert))
    servers = [Server() for _ in range(shards)]
    with plan.on(OwnServers(iter(servers).__next__, shards, 60), items_per_call=load.items_per_call) as table:
        processes, items = (
            [psutil.Process(each.process.pid) for each in servers],
            list(batches(load.case, observations)),
        )
        before, deadline = [sum(each.cpu_times()[:2]) for each in processes], time.monotonic() + SECONDS
        began, inserting = time.process_time(), 0.0
        for batch in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(items)):
            inserting -= time.thread_time()
            table.insert_trusted(batch, 0)
            inserting += time.thread_time()
            while table.inserted - 128 >= (table.sampled + load.items_per_call) / load.samples_per_insert:
                if not table.can_sample(load.items_per_call, wait=60):
                    raise SystemExit("the servers did not keep the pace.")
                table.sample(load.items_per_call)
                table.prefetch(load.items_per_call)
        used = np.subtract([sum(each.cpu_times()[:2]) for each in processes], before)
        seconds = [used.max(), used.sum(), time.process_time() - began - inserting, inserting]
        return [1e6 * each / table.inserted for each in seconds]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for load in LOADS:
        costs = {shards: microseconds_per_step(load, shards) for shards in (1, 4)}
        for shards, own in costs.items():
            figures = [*(f"{each:,.0f}" for each in own), f"{own[0] / costs[1][0]:.2f}"]
            rows.append([load.case.name, load.samples_per_insert, shards, *figures])
    print_table(
        "items | samples per insert | shards | busiest server, µs a step | all servers | learner's client | "
        "actor's client | busiest over one",
        rows,
    )


if __name__ == "__main__":
    run_main(main)
