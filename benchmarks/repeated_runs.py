"""Check that one process can train again and again, on Linux: `python benchmarks/repeated_runs.py runs|pauses`.

`runs` calls `train` many times, and `pauses` pauses a population as often. Both print the process's memory, its memory
maps, and the processor time of one repeat, for each fifth of the repeats.
"""

import argparse
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from console import print_table, run_main

from troupe.experiments import LiveRun, sweep, train

_STEPS = 32  # in a run, or between two pauses
_TINY = {"num_envs": 4, "sequence_length": 8, "epochs": 1, "minibatches": 1, "hidden_sizes": [8], "eval_episodes": 1}


class Reading(NamedTuple):
    megabytes: float
    maps: int
    began: float  # these two are the processor's clock before and after the reading, which is not timed
    ended: float


_readings: list[Reading] = []


def take_reading() -> None:
    began = time.process_time()
    gc.collect()
    maps = Path("/proc/self/maps").read_bytes().count(b"\n")
    _readings.append(Reading(psutil.Process().memory_info().rss / 1e6, maps, began, time.process_time()))


def read_in_the_first_member(run: LiveRun, row: dict[str, float]) -> None:
    if run.folder.name == "member-000":
        take_reading()


def repeat_runs(env: str, repeats: int, out: Path) -> None:
    for seed in range(repeats):
        train("ppo", env, steps=_STEPS, seed=seed, out=out / str(seed), quiet=True, **_TINY)
        take_reading()


def repeat_pauses(env: str, repeats: int, out: Path) -> None:
    periods = {"steps": repeats * _STEPS, "eval_every": _STEPS, "log_every": _STEPS}
    study = {"population": 2, "replace_share": 0.5, "search": {"learning_rate": "log:1e-5..1e-3"}, "rerun": False}
    sweep("ppo", env, out=out, jobs=1, quiet=True, callbacks=[read_in_the_first_member], **periods, **study, **_TINY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["runs", "pauses"])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--repeats", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.repeats < 10:
        parser.error("--repeats must be at least 10.")
    with tempfile.TemporaryDirectory() as folder:
        (repeat_runs if arguments.what == "runs" else repeat_pauses)(arguments.env, arguments.repeats, Path(folder))
    rows, fifth = [], len(_readings) // 5
    for end in range(fifth, len(_readings) + 1, fifth):
        part = _readings[end - fifth : end]
        seconds = statistics.median(later.began - earlier.ended for earlier, later in itertools.pairwise(part))
        rows.append([end, f"{part[-1].megabytes:.0f}", f"{part[-1].maps:,}", f"{seconds:.2f}"])
    print_table("repeats | MB | memory maps | seconds for one", rows)


if __name__ == "__main__":
    run_main(main)
