"""`sweep.json` holds what a sweep was asked to do, and what it has decided. What its runs did is in their folders."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from ...configs.layers import Layer, load_config
from ...configs.settings import values_of
from ...configs.sweep import SweepConfig
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError, warn
from ..storage.changes import read_changes
from ..storage.data_records import DATA_FIELDS, fingerprint
from ..storage.folder_handle import Folder
from ..storage.run_folder import SUMMARY, SWEEP, RunFolder, write_record
from ..storage.sweep_file import FORMAT_VERSION, read_sweep, trial_place
from ..training.settings import settle_run
from .format_2 import upgrade
from .search_space import SearchSpace


@dataclasses.dataclass
class SweepState:
    """The content of `sweep.json`."""

    plan: dict[str, Any]  # the search, the number of seeds, and every setting of the runs
    ranking: dict[str, Any]
    population: int | None
    lengths: list[int]  # the values of `steps` that the sweep has had
    trials: list[dict[str, Any]]  # each trial's `values` and the decisions about it, or each member's first `values`
    pauses: list[list[int]]  # the steps at which each of a population's pauses was due, and at which it came
    copies: list[dict[str, Any]]  # those that were chosen at the last pause, until they are all made
    given: list[str]  # the settings that the user named in the first command
    data: dict[str, str]  # the hashes of the dataset and the demonstrations
    scores_without_runs: dict[str, Any] | None = None  # only a sweep that began in format 1 or 2 has these

    @property
    def earlier_steps(self) -> tuple[int, ...]:
        """The steps at which the runs ended before the sweep was given more."""
        return tuple(length for length in self.lengths if length < self.plan["steps"])

    def score_without_a_run(self, place: str) -> float | None:
        """Return the score that an earlier format recorded for a run whose folder can no longer give it."""
        kept = self.scores_without_runs
        if kept and (kept["steps"], kept["ranking"]) == (self.plan["steps"], self.ranking):
            return kept["scores"].get(place)
        return None

    def save(self, folder: Folder) -> None:
        content = {key: value for key, value in vars(self).items() if value or key != "scores_without_runs"}
        write_record(folder.handle / SWEEP, content, FORMAT_VERSION)


def open_state(
    folder: Folder, agent: str, layers: Sequence[Layer], options: SweepConfig
) -> tuple[SweepState, list[Layer]]:
    """Start a sweep or continue the stored one, and return its state and the layers of its runs' settings."""
    run, config = settle_run(agent, layers)
    search = {name: list(each) if isinstance(each, range) else each for name, each in options.searched.items()}
    plan = plain({"search": search, "seeds": options.seeds, **values_of(run, config)})
    ranking = {name: getattr(options, name) for name in ("metric", "minimize", "whole_curve")}
    given = sorted({key.partition(".")[0].replace("-", "_") for layer in layers for key in layer.values})
    data = {field: found for field in DATA_FIELDS if plan[field] and (found := fingerprint(plan[field]))}
    new = SweepState(plan, ranking, options.population, [run.steps], [], [], [], given, data)
    if not (stored := read_sweep(folder.path)):
        return new, list(layers)
    stored = upgrade(folder.path, stored) if stored.pop("format") < FORMAT_VERSION else stored
    stored.setdefault("given", list(stored["plan"]["search"]))  # a sweep that began in format 1 has neither of these
    stored.setdefault("data", {})
    state = SweepState(**stored)
    searched, steps_before = _check_is_same_sweep(folder, state, new, config), state.plan["steps"]
    _follow_data(folder, state, new)
    if "steps" in given and run.steps >= state.lengths[0]:
        state.plan["steps"] = run.steps
    kept = _settings_to_keep(folder, state, new, searched)
    if state.plan["steps"] != steps_before and "steps" not in searched:
        from .lengths import change_length  # this loads JAX

        last_pause = (state.pauses[-1][1] if state.pauses else 0) if options.population else None
        state.lengths = change_length(folder.path, state.lengths, run.steps, last_pause)
    state.plan["seeds"], state.ranking = options.seeds, ranking
    return state, [Layer(kept), *layers]


def _check_is_same_sweep(folder: Folder, old: SweepState, new: SweepState, config: Any) -> Collection[str]:
    """Refuse another agent, search or population. Return the names of the searched fields."""
    for key in ("agent", "loss"):  # these come first, since they decide how the search is read
        if old.plan.get(key) != new.plan[key]:
            raise _conflict(folder, key, old.plan.get(key), new.plan[key])
    if old.population != new.population:
        raise _conflict(folder, "population", old.population, new.population)
    # Until a trial has finished all of its seeds, their number may have been a mistake, and can be lowered.
    seeds = range(old.plan["seed"], old.plan["seed"] + old.plan["seeds"])
    if len(seeds) > new.plan["seeds"] and any(
        all((folder.path / trial_place(number, seed) / SUMMARY).exists() for seed in seeds)
        for number in range(len(old.trials))
    ):
        raise _conflict(folder, "seeds", len(seeds), new.plan["seeds"])
    before, now = (SearchSpace(each.plan["search"], config, new.plan["agent"]).fields for each in (old, new))
    if before != now:
        raise _conflict(folder, "search", old.plan["search"], new.plan["search"])
    # The logs hold every metric, so runs can be ranked anew, unless the ranking has already chosen copies.
    members = (RunFolder(path) for path in folder.path.glob("member-*"))
    if old.ranking != new.ranking and (old.copies or any(c.copied for each in members for c in read_changes(each))):
        raise _conflict(folder, "the ranking", old.ranking, new.ranking)
    return now.keys()


def _follow_data(folder: Folder, state: SweepState, new: SweepState) -> None:
    """Note where the sweep's data has moved to, and refuse data whose content has changed."""
    for field in state.data.keys() & new.data.keys():
        if new.data[field] != state.data[field]:
            raise TroupeError(
                f"{new.plan[field]} is not the {field} that the sweep in {folder.path} began with: its "
                "content differs. Name the original, or choose another --out."
            )
        state.plan[field] = new.plan[field]
    state.data |= new.data


def _settings_to_keep(folder: Folder, old: SweepState, new: SweepState, searched: Collection[str]) -> dict[str, Any]:
    """Return the settings with which the sweep began, where today's defaults differ. Refuse a flag that differs."""
    stored = {key: value for key, value in old.plan.items() if key not in ("search", "seeds")}
    before = plain(values_of(*load_config(stored, str(folder.path / SWEEP))))
    kept = {key: value for key, value in before.items() if value != new.plan[key] and key not in searched}
    for key in kept:
        if key in old.given or key in new.given:
            raise _conflict(folder, key, kept[key], new.plan[key])
    # A setting that is newer than the sweep keeps the old behaviour, which needs no warning.
    if named := ", ".join(f"{key} {kept[key]} (not {new.plan[key]})" for key in kept if key in stored):
        warn(f"the sweep in {folder.path} goes on as it began, with {named}.")
    return kept


def _conflict(folder: Folder, key: str, before: Any, now: Any) -> TroupeError:
    cure = "Ask for at least as many, or choose" if key in ("seeds", "steps") else "Choose"
    return TroupeError(f"the sweep in {folder.path} has {key} {before}, not {now}. {cure} another --out.")
