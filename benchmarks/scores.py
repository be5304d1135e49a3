"""Measure the score table of docs/benchmarks.md: `python benchmarks/scores.py [PATTERN...]`.

Each row trains its preset on seeds counted from 0, and plays 100 episodes with the final policy. A pattern, such as
`ppo-*` or `*Pendulum*`, picks rows by name: AGENT-ENVIRONMENT, and the variant if any. Runs are kept in --out, so a
second call goes on from the first, and several calls at once share the work.
"""

import argparse
import contextlib
import fnmatch
import statistics
from pathlib import Path

import filelock
from console import print_table, run_main
from score_rows import ROWS, Row

from troupe.configs import RunConfig
from troupe.configs.layers import Layer
from troupe.environments.opening import probe_spec
from troupe.experiments import compare, plot, record, resume, train
from troupe.experiments.results.comparison import Standing
from troupe.experiments.results.estimates import FAILED
from troupe.experiments.storage.run_folder import RunFolder
from troupe.experiments.training.settings import settle_resumed
from troupe.runtime.errors import TroupeError, import_extra, suggestion
from troupe.runtime.xla.threads import use_one_thread


def measure(row: Row, seed: int, out: Path, wait: bool) -> None:
    """Unless told to `wait`, it leaves a run that another call is at."""
    folder = out / row.name / f"seed-{seed}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_suffix(".lock"), timeout=86_400 if wait else 0)
    with contextlib.suppress(filelock.Timeout), lock:
        if not folder.exists():
            data = {row.data_field: dataset_for(row, out)} if row.teacher or row.make_data else {}
            if row.start:
                measure(row_named(row.start), seed, out, wait=True)
                data = {"init_from": out / row.start / f"seed-{seed}"}
            settings = {"eval_every": 0, "eval_episodes": 100, "seed": seed} | row.settings | data
            train(row.agent, row.env, out=folder, quiet=True, **settings)
        elif not (folder / "summary.json").exists():
            resume(folder, quiet=True)


def row_named(name: str | None) -> Row:
    return next(each for each in ROWS if each.name == name)


def measure_rows(rows: list[Row], out: Path) -> None:
    for wait in (False, True):
        for row in rows:
            for seed in range(row.seeds):
                measure(row, seed, out, wait)


def dataset_for(row: Row, out: Path) -> Path:
    path = out / row.name / "dataset.npz"
    with filelock.FileLock(path.with_suffix(".lock"), timeout=3600):
        if row.make_data and not path.exists():
            row.make_data(path)
        elif not path.exists():
            teacher = row_named(row.teacher)
            measure(teacher, 0, out, wait=True)
            record(out / teacher.name / "seed-0", path, episodes=50, random_fraction=row.random_fraction)
    return path


def group_of(row: Row, out: Path) -> Standing:
    folders = [out / row.name / f"seed-{seed}" for seed in range(row.seeds)]
    (group,) = compare(folders, metric=row.metric).environments[0].groups
    return group


def steps_of(row: Row, out: Path) -> int:
    """The budget, which a run overshoots by part of a round."""
    return settle_resumed(RunFolder(out / row.name / "seed-0"), Layer({}))[0].steps


def cells_of(row: Row, out: Path) -> list[str]:
    group = group_of(row, out)
    largest = max(map(abs, group.scores))
    digits = 2 if largest <= 1 else 1 if largest < 20 else 0

    def show(value: float | None) -> str:
        return "failed" if value in (None, FAILED) else f"{value:,.{digits}f}"

    interval = f"{show(group.iqm.value)} ({show(group.iqm.low)} to {show(group.iqm.high)})" if row.seeds > 1 else ""
    label, steps = ", ".join(filter(None, [row.agent, row.variant])), f"{steps_of(row, out) // 1000:,}k"
    median, each = f"**{show(statistics.median(group.scores))}**", "; ".join(map(show, group.scores))
    return [label, row.env, steps, median, interval, each]


def rows_matching(patterns: list[str]) -> list[Row]:
    """It fails now, and not hours later, if a row lacks an extra."""
    names = [row.name for row in ROWS]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise TroupeError(f"no row matches '{pattern}'.{suggestion(pattern, names)}")
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns)]
    import_extra("matplotlib", "plot", "drawing the curves")
    for env in {row.env for row in rows}:
        probe_spec(RunConfig(env=env))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    arguments = parser.parse_args()
    use_one_thread()  # so that a seed's result does not depend on the number of cores
    rows = rows_matching(arguments.patterns)
    measure_rows(rows, arguments.out)
    heading = "agent | environment | steps | median | IQM (95% interval) | each seed"
    print_table(heading, [cells_of(row, arguments.out) for row in rows])
    if online := [arguments.out / row.name for row in rows if not (row.variant or row.teacher or row.make_data)]:
        print("Curves:", plot(online, arguments.out / "curves.png"))


if __name__ == "__main__":
    run_main(main)
