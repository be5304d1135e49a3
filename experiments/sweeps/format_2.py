"""Opens a sweep of format 1 or 2, whose `sweep.json` also held scores, failures and a population's history."""

from pathlib import Path
from typing import Any

from ..storage.changes import read_changes, write_changes
from ..storage.run_folder import RunFolder, write_record
from ..storage.sweep_file import FORMAT_VERSION, RESULTS, member_place, read_winner, trial_place

_FIRST_RANKING = {"metric": "eval_return", "minimize": False, "whole_curve": False}


def upgrade(folder: Path, old: dict[str, Any]) -> dict[str, Any]:
    """Return the content of today's `sweep.json`. What the old one knew of a run moves into that run's folder."""
    plan, generations, ranking = old["plan"], old.get("generations", []), old.get("ranking", _FIRST_RANKING)
    new: dict[str, Any] = {key: old[key] for key in ("plan", "given", "data") if key in old}
    new |= {"ranking": ranking, "population": old.get("population")}
    new["lengths"] = [*old.get("earlier_steps", []), plan["steps"]]
    new["trials"] = [
        {key: trial[key] for key in ("values", "checked_at", "pruned_at") if key in trial}
        | ({"given_up": True} if "failure" in trial else {})
        for trial in old["trials"]
    ]
    new["pauses"] = [[each["until"], each["steps"]] for each in generations if "stage" in each]
    new["copies"] = [
        {"member": number, "source": member["copies"], "before": member["values"], "after": member["next"]}
        | {"replaced": _outcome(member)}
        for each in generations
        if each.get("stage") == "chosen"
        for number, member in enumerate(each["members"])
        if "copies" in member
    ]
    if new["population"]:
        _move_into_members(folder, generations, new["population"])
        return new
    if best := read_winner(folder)[0]:  # today's sweep.json holds no scores from which to tell the best run
        write_record(folder / RESULTS, {"best": best, "steps": None}, FORMAT_VERSION)
    if scores := _move_into_trials(folder, old):
        new["scores_without_runs"] = {"steps": plan["steps"], "ranking": ranking, "scores": scores}
    return new


def _move_into_trials(folder: Path, old: dict[str, Any]) -> dict[str, float]:
    """Return the recorded scores that no folder can give, since the run was deleted or trained further."""
    plan, scores = old["plan"], {}
    for number, trial in enumerate(old["trials"]):
        if "failure" not in trial:
            for path in folder.glob(trial_place(number, 0).replace("seed-0", "seed-*")):
                RunFolder(path).clear_failure()  # its error stopped the whole sweep, and did not fail the trial
        for seed, score in enumerate(trial["returns"], start=plan["seed"]):
            run, steps = RunFolder(folder / trial_place(number, seed)), trial["values"].get("steps", plan["steps"])
            if score is not None and not (run.config_file.exists() and int(run.read_config().values["steps"]) <= steps):
                scores[trial_place(number, seed)] = score
    return scores


def _move_into_members(folder: Path, generations: list[dict[str, Any]], size: int) -> None:
    for number in range(size):
        run = RunFolder(folder / member_place(number))
        history = [each["members"][number] for each in generations]
        if not history or "failure" not in history[-1]:
            run.clear_failure()
        changes = read_changes(run)
        for place, change in enumerate(changes):
            if change.copied:
                ends = (
                    member for member, each in zip(history, generations, strict=True) if each["steps"] >= change.steps
                )
                changes[place] = change._replace(replaced=_outcome(next(ends, {"score": None})))
        if changes:
            write_changes(run, changes)


def _outcome(member: dict[str, Any]) -> dict[str, Any]:
    return {key: member[key] for key in ("score", "failure") if key in member}
