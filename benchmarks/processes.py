"""Run a command in a new process with a cold compilation cache, and measure it."""

import contextlib
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.experiments.storage.logs import read_rows

Figures = dict[str, Any]
TROUPE = Path(sys.executable).with_name("troupe")
_TIMEOUT = 7200


class OutOfTimeError(Exception):
    def __init__(self, output: str) -> None:
        self.output = output


def json_in(output: str) -> Figures:
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def run_process(*command: Any, limit: float = math.inf, variables: dict[str, str] | None = None) -> tuple[str, Figures]:
    """Its output, its whole time, and the peak memory of it and its children."""
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache, "PYTHONUNBUFFERED": "1"} | (variables or {})
        if "TROUPE_CACHE" in (variables or {}):  # The caller keeps a cache from run to run.
            del environment["JAX_COMPILATION_CACHE_DIR"]
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            if time.monotonic() - started > min(limit, _TIMEOUT):
                process.kill()
            with contextlib.suppress(psutil.TimeoutExpired, psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
                process.wait(0.25)
        output.seek(0)
        text = output.read()
    if process.wait() and time.monotonic() - started > limit:
        raise OutOfTimeError(text)
    if process.wait():
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{text}")
    return text, {"process_seconds": time.monotonic() - started, "megabytes": peak / 1e6}


def run_troupe(*words: Any, variables: dict[str, str] | None = None) -> Figures:
    """`troupe train WORDS`: its summary, its times, and its pace from the second row with updates, once compiled."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        _, figures = run_process(TROUPE, "train", *words, "--out", out, variables=variables)
        figures |= json.loads((out / "summary.json").read_text())
        figures["parameters"] = trained_parameters(out)
        rows = [row for row in read_rows(out / "metrics.jsonl") if row["learner_steps"]]
    figures |= {key: value for key, value in rows[-1].items() if key.startswith("time/")}
    if len(rows) < 3:
        return figures
    first, last = rows[1], rows[-1]
    return figures | {"seconds_per_step": (last["seconds"] - first["seconds"]) / (last["steps"] - first["steps"])}


def trained_parameters(run: Path) -> int:
    learner = newest_checkpoint(run / "checkpoints").read("training")["learner"]
    return sum(len(learner["params"][group]) for group in learner["optimizers"])
