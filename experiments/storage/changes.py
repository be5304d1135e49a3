"""`changes.json` lists how a run's hyperparameters and `TRAINING_FIELDS` changed. `config.yaml` has the latest."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from .run_folder import RunFolder, read_record, write_record

_FILE = "changes.json"
_FORMAT_VERSION = 2  # 2 added the run's own settings, and `replaced`
# A resume may change these settings of the run, and they affect what it learns.
TRAINING_FIELDS = ("randomize", "randomize_per", "callbacks", "actors", "overlap", "parameter_period", "max_policy_lag")
Cause = Literal["resume", "callback", "sweep"]


class Change(NamedTuple):
    steps: int
    by: Cause
    before: dict[str, Any]
    after: dict[str, Any]
    copied: str | None = None  # the member of its population whose state the run took here
    replaced: dict[str, Any] | None = None  # the `score` or `failure` of the state that it then lost


def read_changes(folder: RunFolder) -> list[Change]:
    cure = "It only records earlier settings, so you may delete it. Earlier checkpoints then act with the latest ones."
    path = folder.path / _FILE
    return read_record(path, lambda stored: [Change(**each) for each in stored["changes"]], cure, _FORMAT_VERSION) or []


def write_changes(folder: RunFolder, changes: Sequence[Change]) -> None:
    write_record(folder.handle / _FILE, {"changes": [each._asdict() for each in changes]}, _FORMAT_VERSION)


def undoing(changes: Sequence[Change]) -> dict[str, Any]:
    """Return the values that held before all of these changes."""
    return {name: value for change in reversed(changes) for name, value in change.before.items()}
