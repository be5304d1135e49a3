"""What replay costs on each back end, for small and for Atari transitions: `python benchmarks/replay.py`.

Atari items come from random play of Pong, or from noise, which does not compress and so bounds every game.
"""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from troupe.environments.batched import BatchedEnvironment
from troupe.environments.spaces import EnvironmentSpec
from troupe.environments.suites import EnvironmentSource
from troupe.replay import Transition, Uniform
from troupe.replay.items import select
from troupe.replay.memory import MemoryTable
from troupe.replay.packing import Packer
from troupe.replay.reverb.client import Client
from troupe.replay.reverb.server import Server, items_table
from troupe.replay.reverb.table import ReverbTable
from troupe.replay.tables import Table

ITEMS_PER_INSERT, N_STEP = 32, 3


def observations_of(name: str, count: int) -> tuple[EnvironmentSpec, np.ndarray]:
    random = np.random.default_rng(0)
    source = EnvironmentSource("CartPole-v1" if name == "small" else "ALE/Pong-v5")
    with contextlib.closing(BatchedEnvironment(source, 1, [0])) as env:
        if name == "small":
            return env.spec, random.random((count, 4), np.float32)
        if name == "noise":
            frames = random.integers(0, 256, (count + 3, 84, 84), np.uint8)
            return env.spec, np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
        return env.spec, np.concatenate([env.step(random.integers(6, size=1)).observation for _ in range(count)])


def batches(observations: np.ndarray) -> Iterator[Transition]:
    floats, whole = np.ones(ITEMS_PER_INSERT, np.float32), np.ones(ITEMS_PER_INSERT, np.int32)
    for start in range(0, len(observations) - ITEMS_PER_INSERT - N_STEP, ITEMS_PER_INSERT):
        now, then = (observations[start + ahead :][:ITEMS_PER_INSERT] for ahead in (0, N_STEP))
        yield Transition(now, whole, floats, floats, then, (), whole)


def measure(table: Table, process: psutil.Process, observations: np.ndarray, batch_size: int) -> str:
    def costs() -> np.ndarray:
        return np.array([time.perf_counter(), sum(process.cpu_times()[:2]), process.memory_info().rss])

    start = costs()
    for batch in batches(observations):
        table.insert(batch)
    size, filled = table.size(), costs()
    rounds = size // batch_size
    for _ in range(rounds):
        table.sample(batch_size)
    inserting, sampling = (filled - start) / size, (costs() - filled) / (rounds * batch_size)
    speeds = f"{1 / inserting[0]:,.0f} | {1 / sampling[0]:,.0f} | {1e6 * inserting[1]:.1f} | {1e6 * sampling[1]:.1f}"
    return f"{speeds} | {inserting[2]:,.0f}"


def main() -> None:
    print(
        "| items | back end | inserts/s | samples/s | µs an insert | µs a sample | bytes an item |\n" + "|---" * 7 + "|"
    )
    held = []  # freed memory would be used again, and hide what the next table takes
    for name, count, batch_size in (("small", 100_000, 1024), ("Pong", 8000, 32), ("noise", 20_000, 32)):
        spec, observations = observations_of(name, count)
        blank, sampling = select(next(batches(observations)), (0, ...)), Uniform(count, 1, 1)
        held += [observations, table := MemoryTable(sampling, Packer(blank, spec), [0])]
        print(f"| {name} | memory | {measure(table, psutil.Process(), observations, batch_size)} |", flush=True)
        with contextlib.closing(Server()) as server, tempfile.TemporaryDirectory() as root:
            client = Client(server.serve([items_table(sampling)], Path(root)), 60)
            with contextlib.closing(ReverbTable(client, sampling, Packer(blank, spec), owns_server=True)) as remote:
                costs = measure(remote, psutil.Process(server.process.pid), observations, batch_size)
                print(f"| {name} | reverb | {costs} |")


if __name__ == "__main__":
    main()
