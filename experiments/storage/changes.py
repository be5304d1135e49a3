"""`changes.json`: each change of a run's numbers or `TRAINING_FIELDS`. `config.yaml` has those that hold now."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ...runtime.errors import TroupeError
from ...runtime.files import write_atomically
from .run_folder import RunFolder, check_format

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
    path = folder.path / _FILE
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], path, _FORMAT_VERSION)
        return [Change(**each) for each in stored["changes"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError):
        raise TroupeError(f"{path} is damaged. It only records earlier settings, so you may delete it.") from None


def write_changes(folder: RunFolder, changes: Sequence[Change]) -> None:
    lines = ",\n".join(json.dumps(each._asdict()) for each in changes)
    write_atomically(folder.handle / _FILE, f'{{"format": {_FORMAT_VERSION}, "changes": [\n{lines}\n]}}\n')


def undoing(changes: Sequence[Change]) -> dict[str, Any]:
    """The values from before all of these."""
    return {name: value for change in reversed(changes) for name, value in change.before.items()}
