"""Reads `sweep.json` and a sweep's results, for the sweep itself and for commands that take its folder."""

import re
import sys
from pathlib import Path
from typing import Any

from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from .finishes import as_it_ended
from .run_folder import SWEEP, read_record, runs_of_sweep

FORMAT_VERSION = 3  # 3 leaves scores, failures and a population's history to the run folders
RESULTS, SCHEDULE = "results.json", "schedule.json"  # reports, which a sweep writes at its end


def trial_place(number: int, seed: int) -> str:
    return f"trial-{number:03d}/seed-{seed}"


def member_place(number: int) -> str:
    return f"member-{number:03d}"


def read_sweep(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's `sweep.json`, which is empty if the folder is no sweep."""

    def parse(stored: dict[str, Any]) -> dict[str, Any]:
        if not ({"agent", "seeds", "search"} <= stored["plan"].keys() and isinstance(stored["trials"], list)):
            raise ValueError("it lacks the plan or the trials")
        return stored

    cure = "Its runs are whole, but the sweep needs another --out."
    return read_record(folder / SWEEP, parse, cure, FORMAT_VERSION) or {}


def pruned_at(run: Path) -> int | None:
    """Return the step at which the run's trial was pruned, if it was."""
    trial = re.fullmatch(r"trial-(\d+)", run.parent.name)
    trials = read_sweep(run.parent.parent).get("trials", [])[int(trial[1]) :] if trial else []
    return trials[0].get("pruned_at") if trials else None


def searched_by_its_population(run: Path) -> list[str]:
    """Return the names of the searched fields, if the run is a member of a population."""
    members = read_sweep(run.parent).get("trials") if run.name.startswith("member-") else None
    return list(members[0]["values"]) if members else []


def run_or_winner(path: PathLike) -> Path:
    """Return the path itself, unless it is a sweep's folder. That stands for the best run, as it was last ranked."""
    if not ((folder := Path(path)) / SWEEP).is_file():
        return folder
    best, steps = read_winner(folder)
    if best and (run := as_it_ended(folder / best, steps)).is_dir():
        print(f"Using the sweep's best run, {run}", file=sys.stderr)
        return run
    example = f", or name one of its runs, such as {runs[0]}" if (runs := runs_of_sweep(folder)) else ""
    raise TroupeError(f"{folder} is a sweep that has no best run yet. Repeat its command to finish it{example}.")


def read_winner(folder: Path) -> tuple[str | None, int | None]:
    """Return the place of the sweep's best run, and the steps at which it was ranked. Older formats lack the steps."""
    cure = "Repeat the sweep's command, which writes it again."
    for report in (folder / RESULTS, folder / SCHEDULE):
        if winner := read_record(report, lambda each: (str(each["best"]), each.get("steps")), cure, FORMAT_VERSION):
            return winner
    stored = read_sweep(folder)  # formats 1 and 2 hold the scores of a search themselves
    sign = -1 if stored.get("ranking", {}).get("minimize") else 1
    scores = {
        trial_place(number, seed): (sign * trial["score"], sign * score)
        for number, trial in enumerate(stored["trials"])
        if trial.get("score") is not None
        for seed, score in enumerate(trial["returns"], start=stored["plan"]["seed"])
    }
    return max(scores, key=scores.__getitem__, default=None), None
