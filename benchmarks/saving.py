"""The memory that it takes to save and restore a full `memory` table: `python benchmarks/saving.py`."""

import argparse
import resource
import tempfile
from pathlib import Path

import jax
import numpy as np
import psutil
from console import print_table, run_main

from troupe.agents import build
from troupe.environments import EnvironmentSpec, Space

ITEMS_PER_INSERT = 500
ACTION = Space.of("Discrete", (), np.int64, 0, 1)
# With the bytes that each item adds. Frames are noise, which does not compress.
KINDS = {
    "vectors": (Space.of("Box", (500,), np.float32), 4016),
    "frames": (Space.of("Box", (84, 84), np.uint8, 0, 255), 84 * 84),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=KINDS, default="vectors")
    parser.add_argument("--gigabytes", type=float, default=4.0)
    arguments = parser.parse_args()
    space, item_bytes = KINDS[arguments.kind]
    count = max(int(arguments.gigabytes * 1e9 / item_bytes), 1000)
    parts = build("dqn", EnvironmentSpec(space, ACTION), replay_size=count, prioritized=True, hidden_sizes=[8])
    random, idle = np.random.default_rng(0), psutil.Process().memory_info().rss
    row = [arguments.kind, f"{count:,}"]

    def note() -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle
        row.append(f"{peak / 1e9:.2f} GB")

    with tempfile.TemporaryDirectory() as folder:
        with parts.table() as table:
            blank = jax.tree.map(lambda leaf: np.stack([leaf] * ITEMS_PER_INSERT), table.packer.blank)
            while table.size() < count:
                seen = random.integers(0, 256, (ITEMS_PER_INSERT + 1, *space.shape), np.uint8).astype(space.dtype)
                table.insert(blank._replace(observation=seen[:-1], next_observation=seen[1:]))
            note()
            table.save(Path(folder, "table"))
            note()
            expected = table.sample(100).items
        with parts.table() as table:
            table.restore(Path(folder, "table"))
            note()
            if not np.array_equal(table.sample(100).items.observation, expected.observation):
                raise SystemExit("the restored table gives other items")
    print_table("items | count | peak over idle: filled | saved | restored", [row])


if __name__ == "__main__":
    run_main(main)
