"""Read `sweep.json`, and what it says of one of the sweep's runs."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ...runtime.errors import TroupeError
from ...runtime.files import PathLike, write_atomically
from .finishes import as_it_ended
from .run_folder import SWEEP, check_format

FORMAT_VERSION = 3  # 3 leaves scores, failures and a population's history to the run folders
RESULTS, SCHEDULE = "results.json", "schedule.json"  # reports, which a sweep writes at its end


def trial_place(number: int, seed: int) -> str:
    return f"trial-{number:03d}/seed-{seed}"


def member_place(number: int) -> str:
    return f"member-{number:03d}"


def read_sweep(folder: Path) -> dict[str, Any]:
    try:
        state = json.loads((folder / SWEEP).read_bytes())
        check_format(state["format"], folder, FORMAT_VERSION)
        if {"agent", "seeds", "search"} <= state["plan"].keys() and isinstance(state["trials"], list):
            return state
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise TroupeError(f"{folder / SWEEP} is damaged. Its runs are whole, but the sweep needs another --out.")


def pruned_at(run: Path) -> int | None:
    if (trial := re.fullmatch(r"trial-(\d+)", run.parent.name)) and (run.parent.parent / SWEEP).is_file():
        trials = read_sweep(run.parent.parent)["trials"][int(trial[1]) :]
        return trials[0].get("pruned_at") if trials else None
    return None


def searched_by_its_population(run: Path) -> list[str]:
    if run.name.startswith("member-") and (run.parent / SWEEP).is_file():
        return [name for trial in read_sweep(run.parent)["trials"][:1] for name in trial["values"]]
    return []


def run_or_winner(path: PathLike) -> Path:
    """The path itself, unless it is a sweep's folder. That stands for the best run, as the sweep last ranked it."""
    if not ((folder := Path(path)) / SWEEP).is_file():
        return folder
    best, steps = read_winner(folder)
    if best and (run := as_it_ended(folder / best, steps)).is_dir():
        print(f"Using the sweep's best run, {run}", file=sys.stderr)
        return run
    example = min([*folder.glob("trial-*/seed-*"), *folder.glob("member-*")], default=None)
    raise TroupeError(
        f"{folder} is a sweep that has no best run yet. Repeat its command to finish it"
        + (f", or name one of its runs, such as {example}." if example else ".")
    )


def read_winner(folder: Path) -> tuple[str | None, int | None]:
    """The place of the sweep's best run, and the steps at which it was ranked. Older formats lack the steps."""
    for report in (folder / RESULTS, folder / SCHEDULE):
        try:
            reported = json.loads(report.read_bytes())
            return str(reported["best"]), reported.get("steps")
        except FileNotFoundError:
            continue
        except (ValueError, KeyError, TypeError):
            raise TroupeError(f"{report} is damaged. Repeat the sweep's command, which writes it again.") from None
    stored = read_sweep(folder)  # formats 1 and 2 hold the scores of a search themselves
    sign = -1 if stored.get("ranking", {}).get("minimize") else 1
    scores = {
        trial_place(number, seed): (sign * trial["score"], sign * score)
        for number, trial in enumerate(stored["trials"])
        if trial.get("score") is not None
        for seed, score in enumerate(trial["returns"], start=stored["plan"]["seed"])
    }
    return max(scores, key=scores.__getitem__, default=None), None


def write_results(folder: Path, best: str, steps: int | None, **results: Any) -> None:
    """Write the report of a finished sweep. `best` is the place of its best run, which was ranked at `steps`."""
    report = {"format": FORMAT_VERSION, "best": best, "steps": steps, **results}
    write_atomically(folder / RESULTS, json.dumps(report, indent=1) + "\n")
