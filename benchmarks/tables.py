"""Print the tables of docs/benchmarks.md."""

from typing import Any


def print_table(header: str, rows: list[list[Any]]) -> None:
    lines = [" | ".join(map(str, row)) for row in rows]
    print(f"| {header} |", "|---" * (header.count("|") + 1) + "|", *(f"| {line} |" for line in lines), "", sep="\n")
