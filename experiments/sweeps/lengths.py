"""Gives a sweep another `--steps`.

A sweep's lengths are the values of `--steps` that it has been given. Every run ends at each of them in turn, so that
all runs have had the same schedules. A length that was asked for by mistake can be taken back.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ...configs.hyperparameters import with_hyperparameters
from ...runtime.errors import TroupeError
from ..storage.changes import undoing, write_changes
from ..storage.checkpoints import Checkpoint, unused_name
from ..storage.finishes import keep_finishes
from ..storage.logs import drop_rows_after, last_row
from ..storage.run_folder import RunFolder, runs_of_sweep, saved_in
from .stored_run import StoredRun


def change_length(sweep: Path, lengths: Sequence[int], steps: int, last_pause: int | None) -> list[int]:
    """Prepare the runs to end at `steps`, and return the sweep's new lengths.

    `last_pause` is the step of a population's last pause, and None for a search.
    """
    shorter = max(length for length in lengths if length <= steps)
    runs = [StoredRun(folder) for folder in map(RunFolder, runs_of_sweep(sweep)) if folder.config_file.exists()]
    unchanged = [each for each in runs if not any(change.by == "resume" for change in each.changes)]
    beyond = [each for each in unchanged if each.run.steps in lengths and each.run.steps > steps]
    ends = {each: _checkpoint_at(each, shorter) for each in beyond}
    stuck = [each for each in beyond if ends[each] is None]
    ended_at = max([shorter, *(each.steps_of(finish) for each in runs if (finish := each.finish_at(shorter)))])
    if last_pause is not None and beyond and (stuck or last_pause > ended_at):
        _shorten_population(beyond, steps)
    elif lost := next((each for each in stuck if not each.finish_at(steps)), None):
        raise TroupeError(
            f"{lost.folder.path} has trained too long with --steps {lost.run.steps} to go back to step {shorter:,}. "
            f"Ask for --steps {lost.run.steps} or more, or move that run out of the sweep, which then trains it anew."
        )
    else:
        for each, end in ends.items():
            if end:
                _rewind(each, shorter, *end)
    # A length counts only if a run is on its way there or has finished there.
    runs = [StoredRun(each.folder) for each in runs]
    used = {each.run.steps for each in runs if not each.folder.read_failure()}
    used |= {finish.settings["steps"] for each in runs for finish in each.finishes}
    return sorted({steps, *(length for length in lengths if length in used or length < min(shorter, steps))})


def _checkpoint_at(stored: StoredRun, length: int) -> tuple[int, int] | None:
    """Return the number and the steps of the checkpoint with which the run ended at this length.

    It is None if that checkpoint is gone, or if the run has since finished at a greater length.
    """
    if any(finish.settings["steps"] > length for finish in stored.finishes):
        return None
    for path in reversed(saved_in(stored.folder.checkpoints)):
        if (counters := Checkpoint(path, only="training").read("training")["counters"])["finished"]:
            return int(path.name), counters["logged_at"]
    return None


def _rewind(stored: StoredRun, length: int, checkpoint: int, steps: int) -> None:
    """Take a run back to its end at `length`. Its later steps followed the schedules of another length."""
    folder = stored.folder
    kept = [each for each in stored.changes if each.steps < steps or (each.steps == steps and each.copied)]
    with folder.locked():
        for path in reversed(saved_in(folder.checkpoints)):
            if int(path.name) > checkpoint:
                path.rename(unused_name(path, "abandoned"))
        drop_rows_after(folder, steps)
        # The sweep resumes the run, which then writes its summary again.
        keep_finishes(folder, [each for each in stored.finishes if each.settings["steps"] < length])
        folder.clear_outcome()
        config = with_hyperparameters(stored.config, undoing(stored.changes[len(kept) :]))
        folder.write_config(dataclasses.replace(stored.run, steps=length), config)
        if kept != stored.changes:
            write_changes(folder, kept)


def _shorten_population(members: Sequence[StoredRun], steps: int) -> None:
    """Give the members fewer steps without rewinding them, since they have copied each other in the meantime."""
    reached = max(row["steps"] if (row := last_row(each.folder.metrics_file)) else 0 for each in members)
    if reached >= steps:
        raise TroupeError(f"this population has already reached step {reached:,}. Ask for more --steps than that.")
    for each in members:
        with each.folder.locked():
            each.folder.write_config(dataclasses.replace(each.run, steps=steps), each.config)
