"""Finds, checks and records changes of a run's settings. The run restarts from a checkpoint to make one."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from ...agents.building.plan import Plan
from ...configs.hyperparameters import (
    Hyperparameters,
    describe_hyperparameters,
    hyperparameters_in,
    with_hyperparameters,
)
from ...configs.run import RunConfig
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ..storage.changes import TRAINING_FIELDS, Cause, Change, read_changes, undoing, write_changes
from ..storage.finishes import keep_end, keep_finishes, read_finishes
from ..storage.run_folder import RunFolder


class Changes:
    """Compares the settings with which a run goes on with those that led to its checkpoint, which is at `steps`."""

    def __init__(self, folder: RunFolder, run: RunConfig, config: Any, steps: int, by: Cause) -> None:
        self._folder, self._run, self._steps, self._by, self.config = folder, run, steps, by, config
        self._stored_run, stored_config = folder.load_configs()
        self._stored = hyperparameters_in(stored_config)
        self._recorded = read_changes(folder)
        # A change at or after the checkpoint has left no trace in it, unless it is the copy that made the checkpoint.
        self._kept = [each for each in self._recorded if each.steps < steps or (each.steps == steps and each.copied)]
        undone = self._recorded[len(self._kept) :]
        self._before = self._stored | _training_settings(self._stored_run) | undoing(undone)
        if undone and hyperparameters_in(config) == self._stored:
            self._by = undone[0].by

    def grant(self, asked: Hyperparameters, given: Collection[str]) -> None:
        """Applies what callbacks had asked for at the checkpoint, unless it has changed since or is `given`."""
        still = {name for name in asked if name not in given and self._stored.get(name) == self._before.get(name)}
        if still:
            self.config, self._by = with_hyperparameters(self.config, {name: asked[name] for name in still}), "callback"

    @property
    def new(self) -> Change | None:
        """The change of the agent's hyperparameters at the checkpoint, if there is one."""
        before = {name: value for name, value in self._before.items() if name not in TRAINING_FIELDS}
        return self._change(before, hyperparameters_in(self.config), self._by)

    @property
    def new_in_the_run(self) -> Change | None:
        """The change of the run's own settings at the checkpoint, which only a resume can make."""
        before = {name: self._before[name] for name in TRAINING_FIELDS}
        return self._change(before, _training_settings(self._run), "resume")

    @property
    def all(self) -> list[Change]:
        """Every change that holds. A run that is resumed at step 0 has simply begun with the new settings."""
        new = (each for each in (self.new, self.new_in_the_run) if each)
        return self._kept + [each for each in new if self._steps or each.by == "callback"]

    def _change(self, before: dict[str, Any], now: dict[str, Any], by: Cause) -> Change | None:
        names = [name for name in before | now if before.get(name) != now.get(name)]
        before, after = ({name: values.get(name) for name in names} for values in (before, now))
        return Change(self._steps, by, before, after) if names else None

    def names(self, since: int | None = None) -> set[str]:
        """Returns the settings that have changed at the checkpoint, or from an earlier step on."""
        since = self._steps if since is None else since
        return {name for each in self.all if each.steps >= since for name in each.after}

    def config_at(self, steps: int) -> Any:
        """Returns the agent's config as it was when the run reached an earlier step."""
        earlier = undoing([each for each in self.all if each.steps >= steps])
        return with_hyperparameters(self.config, {name: earlier[name] for name in earlier.keys() - TRAINING_FIELDS})

    def refuse_if_finished(self) -> None:
        """Refuses a resume whose changes would do nothing. It allows harmless ones, such as more actors."""
        own = self.new_in_the_run
        change = own if own and not own.after.keys().isdisjoint({"randomize", "randomize_per"}) else self.new
        if change and change.by == "resume":
            raise TroupeError(
                f"this run has finished, at step {self._steps:,}, so {describe_hyperparameters(change.after)} would do "
                "nothing. Raise --steps too."
            )

    def record(self) -> None:
        """Writes the changes and the new config. A run that had finished with fewer steps keeps that summary."""
        folder = self._folder
        if self.all != self._recorded:
            write_changes(folder, self.all)
        if folder.summary_file.exists():
            keep_end(folder, self._steps)
            if self._run.steps > self._stored_run.steps:
                keep_finishes(folder, read_finishes(folder, self._stored_run))
        folder.clear_outcome()  # first, so that a kill never leaves the old summary beside the new config
        folder.write_config(self._run, self.config)


def _training_settings(run: RunConfig) -> dict[str, Any]:
    return plain({name: getattr(run, name) for name in TRAINING_FIELDS})


def check_change(plan: Plan, numbers: Hyperparameters) -> None:
    """Refuses these hyperparameters unless a run with them would have the same shapes and the same replay items."""
    config = with_hyperparameters(plan.config, numbers)
    # Only the other plan's shapes are needed, and a compiled plan does not trace its whole step to find them.
    other = dataclasses.replace(plan.with_config(config), is_compiled=True)
    names = " and ".join(numbers)

    def shapes(each: Plan) -> Any:
        tree = (each.step.shapes, each.tables.blank, each.blank_step if each.width else None)
        items = each.agent.table.items
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree), each.width, items.length, items.period

    if shapes(other) != shapes(plan):
        own = hyperparameters_in(plan.config)
        raise TroupeError(
            f"{names} cannot change: {describe_hyperparameters(numbers)} gives the run's state other shapes than "
            f"{describe_hyperparameters({name: own.get(name) for name in numbers})}."
        )
    cuts_again = plan.data or (plan.is_compiled and not plan.run.demonstrations)
    if other.agent.table.items != plan.agent.table.items and not cuts_again:
        raise TroupeError(
            f"{names} cannot change here, since the items in this run's replay were made with the old value. "
            "That works on a dataset, and in a compiled run without demonstrations. Or start anew with --init-from."
        )
