"""A finished run that is trained further keeps its summary in `summaries.json`, and in a sweep its checkpoint too."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...configs.run import RunConfig
from ...configs.yaml_text import plain
from ...runtime.errors import SaveError, TroupeError
from .run_folder import CHECKPOINTS, SWEEP, Result, RunFolder, read_record, saved_in, summary_of, write_record

_FILE = "summaries.json"
# A resume may change these settings, which decide when a run ends and how it is scored.
_OF_EVALUATION = ("eval_every", "eval_episodes", "eval_env_args", "eval_max_steps", "eval_sample")
SCORING_FIELDS = ("steps", "target_return", *_OF_EVALUATION)


class Finish(NamedTuple):
    """A finished run's summary, and the values that `SCORING_FIELDS` had at the time."""

    settings: dict[str, Any]
    summary: Result


def scoring_settings(run: RunConfig) -> dict[str, Any]:
    return plain({name: getattr(run, name) for name in SCORING_FIELDS})


def read_finishes(folder: RunFolder, run: RunConfig) -> list[Finish]:
    """Return the earlier finishes, and then the present one if the run has finished. `run` is its stored config."""

    def parse(stored: dict[str, Any]) -> list[Finish]:
        return [Finish(each["settings"], Result(folder.path, **each["summary"])) for each in stored["summaries"]]

    earlier = read_record(folder.path / _FILE, parse, "It only records earlier summaries, so you may delete it.") or []
    try:
        summary = folder.read_summary()
    except (ValueError, TypeError):
        raise TroupeError(f"{folder.summary_file} is damaged. Delete it, and a resume writes it again.") from None
    return [*earlier, Finish(scoring_settings(run), summary)] if summary else earlier


def keep_finishes(folder: RunFolder, finishes: Sequence[Finish]) -> None:
    """Store these as the run's earlier finishes, one for each value of `steps`."""
    entries = {each["steps"]: {"settings": each, "summary": summary_of(summary)} for each, summary in finishes}
    write_record(folder.handle / _FILE, {"summaries": list(entries.values())})


def keep_end(folder: RunFolder, steps: int) -> None:
    """Copy the config and the last checkpoint, without replay, of a sweep's run that has finished at these steps.

    The sweep has ranked that policy, and needs it even after the run's own checkpoints have been replaced.
    """
    end, saved = _end(folder.handle, steps), saved_in(folder.checkpoints)
    is_in_a_sweep = any((parent / SWEEP).is_file() for parent in folder.path.resolve().parents[:3])
    if not (is_in_a_sweep and saved) or end.exists():
        return
    partial, without_replay = end.with_name(f".{end.name}.partial"), shutil.ignore_patterns("replay")
    try:
        shutil.copytree(saved[-1], partial / CHECKPOINTS / saved[-1].name, ignore=without_replay, dirs_exist_ok=True)
        shutil.copy(folder.config_file, partial)
        partial.rename(end)
    except OSError as error:
        raise SaveError(f"cannot keep the checkpoint with which {folder.path} has finished: {error}") from None


def as_it_ended(run: Path, steps: int | None) -> Path:
    """Return the folder from which to load the policy that a sweep's run had at these steps."""
    return end if steps is not None and (end := _end(run, steps)).is_dir() else run


def _end(run: Path, steps: int) -> Path:
    return run / CHECKPOINTS / f"end-{steps}"
