"""What replay costs on each back end, and through Reverb's official client: `python benchmarks/replay.py [SOURCE...]`.

Atari items come from random play of Pong, or from noise, which does not compress and so bounds every game.
"""

import argparse
import contextlib
import ctypes
import functools
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil
from console import print_table, run_main

from troupe.environments.host.batched import BatchedEnvironment
from troupe.environments.specs.spec import EnvironmentSpec
from troupe.environments.suites.sources import EnvironmentSource
from troupe.replay import Sequences, Table, TableSpec, Trajectory, Transitions, Uniform
from troupe.replay.adders import WindowAdder
from troupe.replay.back_ends import TablePlan
from troupe.replay.items import Item, select
from troupe.replay.reverb.install import server_python
from troupe.replay.reverb.server import Server
from troupe.replay.reverb.server_tables import items_table
from troupe.replay.reverb.servers import Servers

STEPS_PER_INSERT = 64
SECONDS_OF_SAMPLING = 4


class Case(NamedTuple):
    name: str
    source: str
    steps: int
    items: Transitions | Sequences
    batch_size: int
    with_official_client: bool = False


CASES = [
    Case("small transitions", "small", 100_000, Transitions(), 256, with_official_client=True),
    Case("Pong transitions", "Pong", 10_000, Transitions(3), 32),
    Case("Pong transitions, 256 at once", "Pong", 10_000, Transitions(3), 256),
    Case("noise transitions", "noise", 20_000, Transitions(3), 32),
    Case("Pong sequences", "Pong", 10_000, Sequences(20, 20), 8, with_official_client=True),
]


@functools.cache
def observations_of(source: str, count: int) -> tuple[EnvironmentSpec, np.ndarray]:
    random = np.random.default_rng(0)
    name = "CartPole-v1" if source == "small" else "ALE/Pong-v5"
    with contextlib.closing(BatchedEnvironment(EnvironmentSource(name), 1, [0])) as env:
        if source == "small":
            return env.spec, random.random((count, 4), np.float32)
        if source == "noise":
            frames = random.integers(0, 256, (count + 3, 84, 84), np.uint8)
            return env.spec, np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
        return env.spec, np.concatenate([env.step(random.integers(6, size=1)).observation for _ in range(count)])


def batches(case: Case, observations: np.ndarray) -> Iterator[Item]:
    adder = WindowAdder(case.items)
    floats, whole, no = (np.zeros((STEPS_PER_INSERT, 1), kind) for kind in (np.float32, np.int32, bool))
    for start in range(0, len(observations) - STEPS_PER_INSERT - 1, STEPS_PER_INSERT):
        now, then = (observations[start + ahead :][:STEPS_PER_INSERT, None] for ahead in (0, 1))
        yield adder.add(Trajectory(now, whole, floats, floats, no, no, then, (), (), whole))


def plan_of(case: Case, sampling: Uniform) -> tuple[TablePlan, np.ndarray]:
    """The table, and the observations to fill it from."""
    spec, observations = observations_of(case.source, case.steps)
    blank = jax.tree.map(np.asarray, select(next(batches(case, observations)), 0))
    return TablePlan({"items": TableSpec(case.items, sampling)}, blank, spec), observations


def measure(table: Table, holder: psutil.Process, case: Case, observations: np.ndarray) -> list[str]:
    def costs() -> np.ndarray:
        return np.array([time.perf_counter(), sum(holder.cpu_times()[:2]), holder.memory_info().rss])

    ctypes.CDLL(None).malloc_trim(0)  # or the table would fill memory that is already counted
    start = costs()
    for batch in batches(case, observations):
        table.insert_trusted(batch, 0)
    size, filled = table.size(), costs()
    rounds = 0
    while time.perf_counter() - filled[0] < SECONDS_OF_SAMPLING:
        table.prefetch(2 * case.batch_size)  # a batch ahead, as in a run
        table.sample(case.batch_size)
        rounds += 1
    inserting, sampling = (filled - start) / size, (costs() - filled) / (rounds * case.batch_size)
    speeds = [f"{1 / each[0]:,.0f}" for each in (inserting, sampling)]
    return [*speeds, f"{1e6 * inserting[1]:,.1f} / {1e6 * sampling[1]:,.1f}", f"{inserting[2]:,.0f}"]


def measure_official_client(address: str, case: Case, observations: np.ndarray, folder: Path) -> list[str]:
    np.save(file := folder / "observations.npy", observations)
    script, length = Path(__file__).with_name("official_client.py"), getattr(case.items, "length", 1)
    command = [server_python(), "-I", script, address, file, str(length), str(case.batch_size)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if result.returncode:
        raise SystemExit(result.stderr)
    return [*(f"{float(speed):,.0f}" for speed in result.stdout.split()), "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="small, Pong or noise; by default all")
    sources = parser.parse_args().sources
    rows, held = [], []  # freed memory would be used again, and hide what the next table takes
    for case in (each for each in CASES if each.source in sources or not sources):
        plan, observations = plan_of(case, sampling := Uniform(case.steps, 1, 1))
        held += [observations, table := plan.in_memory([0])]
        rows.append([case.name, "`memory`", *measure(table, psutil.Process(), case, observations)])
        with contextlib.closing(Server()) as server, tempfile.TemporaryDirectory() as folder:
            root = Path(folder, "root")
            with plan.through(Servers([server.serve([items_table(sampling)], root)], 60), rate_limited=False) as remote:
                costs = measure(remote, psutil.Process(server.process.pid), case, observations)
                rows.append([case.name, "`reverb`", *costs])
            if case.with_official_client:
                address = server.serve([items_table(sampling)], root)
                costs = measure_official_client(address, case, observations, Path(folder))
                rows.append([case.name, "official client", *costs])
    print_table("items | through | inserts/s | samples/s | CPU µs an insert / a sample | bytes an item", rows)


if __name__ == "__main__":
    run_main(main)
