"""Reads from its folder what one of a sweep's runs has done. A sweep keeps no other record of that."""

from collections.abc import Mapping
from typing import Any

from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ..storage.changes import read_changes, undoing
from ..storage.finishes import Finish, read_finishes, scoring_settings
from ..storage.run_folder import RunFolder


class ChangedRunError(TroupeError):
    """The run has other settings than its sweep asks for. The sweep neither scores it nor writes to it."""


class StoredRun:
    """A snapshot of a run folder that has a config. Make a new one after training."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.run, self.config = folder.load_configs()
        self.changes, self.finishes = read_changes(folder), read_finishes(folder, self.run)
        self.first_settings = flat_settings(values_of(self.run, self.config) | undoing(self.changes))

    def steps_of(self, finish: Finish) -> int:
        return finish.summary.learner_steps if self.run.dataset else finish.summary.env_steps

    def finish_at(self, steps: int) -> Finish | None:
        """Return how the run finished when it was asked for these steps, even if it has trained further since."""
        for finish in reversed(self.finishes):
            asked = finish.settings["steps"]
            if asked == steps or (asked < steps and (finish.summary.reached_target or self.steps_of(finish) >= steps)):
                return finish
        return None

    def check_unchanged(self, wanted: RunConfig, first_settings: Mapping[str, Any]) -> None:
        """Raise unless the run has had the sweep's settings for all of the steps that the sweep asks for."""
        finish, ours = self.finish_at(wanted.steps), scoring_settings(wanted)
        theirs = finish.settings if finish else scoring_settings(self.run)
        theirs = theirs | {"steps": max(theirs["steps"], wanted.steps)}  # the sweep can add the steps that it lacks
        pairs = [(name, theirs[name], ours[name]) for name in ours]
        for change in self.changes:
            if change.by == "resume" and not (finish and change.steps >= self.steps_of(finish)):
                pairs += [(name, value, change.before[name]) for name, value in change.after.items()]
        pairs += [(name, self.first_settings.get(name), value) for name, value in first_settings.items()]
        for name, found, expected in pairs:
            if found != expected:
                raise ChangedRunError(
                    f"it was resumed with {name} {found}, and the sweep has {expected}. "
                    "Move it out of the sweep to run that seed again, or start a sweep with other settings."
                )


def flat_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with each mapping replaced by its entries, which get names such as `env_args.KEY`."""
    flat: dict[str, Any] = {}
    for name, value in plain(values).items():
        flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat
