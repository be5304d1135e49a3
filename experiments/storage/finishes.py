"""`summaries.json`: how a run had finished each time before it was given more steps."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...configs.run import RunConfig
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ...runtime.files import write_atomically
from .run_folder import Result, RunFolder, check_format

_FILE, _FORMAT_VERSION = "summaries.json", 1
# A resume may change these settings, which decide when a run ends and how it is scored.
SCORING_FIELDS = (
    "steps",
    "target_return",
    "eval_every",
    "eval_episodes",
    "eval_env_args",
    "eval_max_steps",
    "eval_sample",
)


class Finish(NamedTuple):
    """A finished run's summary, and the values that `SCORING_FIELDS` had at the time."""

    settings: dict[str, Any]
    summary: Result


def scoring_settings(run: RunConfig) -> dict[str, Any]:
    return plain({name: getattr(run, name) for name in SCORING_FIELDS})


def read_finishes(folder: RunFolder, run: RunConfig) -> list[Finish]:
    """The earlier finishes, and then the present one if the run has finished. `run` is its stored config."""
    earlier = _read_earlier(folder)
    try:
        summary = folder.read_summary()
    except (ValueError, TypeError):
        raise TroupeError(f"{folder.summary_file} is damaged. Delete it, and a resume writes it again.") from None
    return [*earlier, Finish(scoring_settings(run), summary)] if summary else earlier


def keep_finishes(folder: RunFolder, finishes: Sequence[Finish]) -> None:
    """Store these as the run's earlier finishes, one for each value of `steps`."""
    entries = {
        settings["steps"]: {"settings": settings, "summary": _without_folder(summary)} for settings, summary in finishes
    }
    stored = {"format": _FORMAT_VERSION, "summaries": list(entries.values())}
    write_atomically(folder.handle / _FILE, json.dumps(stored, indent=1) + "\n")


def _without_folder(summary: Result) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(summary).items() if key != "folder"}


def _read_earlier(folder: RunFolder) -> list[Finish]:
    path = folder.path / _FILE
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], path, _FORMAT_VERSION)
        return [Finish(each["settings"], Result(folder.path, **each["summary"])) for each in stored["summaries"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        raise TroupeError(f"{path} is damaged. It only records earlier summaries, so you may delete it.") from None
