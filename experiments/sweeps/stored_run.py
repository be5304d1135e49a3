"""What one of a sweep's runs has done, as its folder tells it. A sweep keeps no other record of that."""

import functools
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from ...configs.layers import load_config
from ...configs.numbers import as_fields
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ..storage.changes import Change, read_changes, undoing
from ..storage.finishes import Finish, read_finishes, scoring_settings
from ..storage.run_folder import Result, RunFolder


class ChangedRunError(TroupeError):
    """The run has other settings than its sweep asks for. The sweep neither scores it nor writes to it."""


class StoredRun:
    """A reader of a run folder that has a config. It reads each file once, so make a new one after training."""

    def __init__(self, folder: RunFolder) -> None:
        stored = folder.read_config()
        self.folder = folder
        self.run, self.config = load_config(stored.values, str(stored.file))

    @classmethod
    def of(cls, folder: RunFolder) -> "StoredRun | None":
        return cls(folder) if folder.config_file.exists() else None

    @functools.cached_property
    def changes(self) -> list[Change]:
        return read_changes(self.folder)

    @functools.cached_property
    def finishes(self) -> list[Finish]:
        return read_finishes(self.folder, self.run)

    def first_values(self, names: Collection[str]) -> dict[str, Any]:
        """The values with which the run began."""
        values = plain(values_of(self.run, self.config))
        return values_named(values | as_fields(SimpleNamespace(**values), undoing(self.changes)), names)

    def steps_of(self, summary: Result) -> int:
        return summary.learner_steps if self.run.dataset else summary.env_steps

    def finish_at(self, steps: int) -> Finish | None:
        """How the run finished when it was asked for these steps, even if it has been trained further since."""
        for finish in reversed(self.finishes):
            asked, summary = finish.settings["steps"], finish.summary
            if asked == steps or (asked < steps and (summary.reached_target or self.steps_of(summary) >= steps)):
                return finish
        return None

    def check_unchanged(self, wanted: RunConfig, first_values: Mapping[str, Any]) -> None:
        """Raise unless the run has had the sweep's settings for all of the steps that the sweep asks for."""
        finish, ours = self.finish_at(wanted.steps), scoring_settings(wanted)
        theirs = finish.settings if finish else scoring_settings(self.run)
        theirs = theirs | {"steps": max(theirs["steps"], wanted.steps)}  # the sweep can add the steps that it lacks
        pairs = [(name, theirs[name], ours[name]) for name in ours]
        for change in self.changes:
            if change.by == "resume" and not (finish and change.steps >= self.steps_of(finish.summary)):
                pairs += [(name, value, change.before[name]) for name, value in change.after.items()]
        pairs += [(name, value, first_values[name]) for name, value in self.first_values(first_values).items()]
        for name, found, expected in pairs:
            if found != expected:
                raise ChangedRunError(
                    f"it was resumed with {name} {found}, and the sweep has {expected}. "
                    "Move it out of the sweep to run that seed again, or start a sweep with other settings."
                )


def values_named(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Pick settings by name, where a name such as `env_args.KEY` is that of an entry in a mapping."""
    parts = {name: name.partition(".") for name in names}
    return {name: values[field].get(key) if key else values.get(field) for name, (field, _, key) in parts.items()}
