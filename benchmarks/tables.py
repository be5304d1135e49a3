"""Measure the time and memory of `troupe import` on ten million rows: `python benchmarks/tables.py`."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from console import print_table, run_main

_ROWS, _AT_ONCE = 10_000_000, 10


def write_tables(folder: Path) -> None:
    """Writes seven columns, in which the rows of ten episodes at a time are interleaved."""
    import numpy as np
    import pyarrow.csv
    import pyarrow.parquet

    random, rows = np.random.default_rng(0), np.arange(_ROWS)
    columns = {name: random.normal(size=_ROWS).round(4) for name in ("a", "b", "c", "d", "action", "reward")}
    table = pyarrow.table(columns | {"episode": rows // 10_000 * _AT_ONCE + rows % _AT_ONCE})
    pyarrow.csv.write_csv(table, folder / "log.csv")
    pyarrow.parquet.write_table(table, folder / "log.parquet")


def measure(table: Path) -> list[str]:
    columns = "--observations a b c d --actions action --reward reward --episode episode"
    command = [sys.executable, "-P", "-m", "troupe.cli.main", "import", str(table), *columns.split()]
    out, began = table.with_name(f"{table.name}.npz"), time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"importing {table.name} has failed.")
    sizes = (table.stat().st_size, 4 * 10 * _ROWS, usage.ru_maxrss * 1024)  # A step has ten numbers of four bytes.
    return [table.name, f"{time.monotonic() - began:.0f}", *(f"{each / 1e6:,.0f}" for each in sizes)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        writer = multiprocessing.Process(target=write_tables, args=[Path(name)])  # A child would inherit its peak.
        writer.start()
        writer.join(timeout=1800)
        rows = [measure(Path(name, each)) for each in ("log.csv", "log.parquet")]
    print_table("table | seconds | its MB | the dataset's MB | peak MB", rows)


if __name__ == "__main__":
    run_main(main)
