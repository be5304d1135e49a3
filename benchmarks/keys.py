"""What a key costs small transitions: `python benchmarks/keys.py`. Servers with and without one take turns."""

import argparse
import contextlib
import functools
import statistics
import time

from console import run_main

from replay import CASES, batches, plan_of
from troupe.replay import Table, Uniform
from troupe.replay.items import Item
from troupe.replay.reverb.hosts import OwnServers
from troupe.replay.reverb.server import Server
from troupe.runtime.keys import Key

TURNS, CASE = 11, CASES[0]._replace(steps=10_000)


def seconds_to_insert(table: Table, items: list[Item]) -> float:
    began = time.perf_counter()
    for batch in items:
        table.insert_trusted(batch, 0)
    table.size()
    return time.perf_counter() - began


def seconds_to_sample(table: Table, items: list[Item]) -> float:
    began = time.perf_counter()
    for _ in range(2 * len(items)):
        table.prefetch(2 * CASE.batch_size)
        table.sample(CASE.batch_size)
    return time.perf_counter() - began


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    plan, observations = plan_of(CASE, Uniform(100_000, 1, 1))
    items = list(batches(CASE, observations))
    with contextlib.ExitStack() as closing:
        hosts = [OwnServers(functools.partial(Server, key=key), 1, 60, key) for key in (None, Key.make())]
        plain, keyed = (closing.enter_context(plan.on(host)) for host in hosts)
        for name, seconds in (("inserts", seconds_to_insert), ("samples", seconds_to_sample)):
            ratios = [seconds(plain, items) / seconds(keyed, items) for _ in range(TURNS)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name} a second with a key, over without: {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    run_main(main)
