"""What the benchmarks print: the tables of docs/benchmarks.md, and errors."""

from collections.abc import Callable
from typing import Any

from troupe.runtime.errors import TroupeError


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except TroupeError as error:
        raise SystemExit(f"error: {error}") from None


def print_table(header: str, rows: list[list[Any]]) -> None:
    lines = [" | ".join(map(str, row)) for row in rows]
    print(f"| {header} |", "|---" * (header.count("|") + 1) + "|", *(f"| {line} |" for line in lines), "", sep="\n")
