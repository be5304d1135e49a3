"""`sweep.json`: what a sweep was asked to do, and what it has decided. What its runs did is in their folders."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...configs.layers import Layer, load_config
from ...configs.settings import values_of
from ...configs.sweep import SweepConfig
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError, warn
from ...runtime.files import write_atomically
from ..storage.data_records import DATA_FIELDS, fingerprint
from ..storage.run_folder import SWEEP, RunFolder
from ..storage.sweep_file import FORMAT_VERSION, read_sweep, read_winner, trial_place, write_results
from ..training.launch import settle_run
from .format_2 import upgrade
from .lengths import change_length
from .ranking import Ranking
from .search_space import SearchSpace
from .stored_run import StoredRun


def refuse_if_no_sweep(folder: Path) -> None:
    if not folder.exists() or (folder / SWEEP).exists():
        return
    if not folder.is_dir() or {entry.name for entry in folder.iterdir()} - {".lock", f".{SWEEP}.partial"}:
        raise TroupeError(f"{folder} already exists and is no sweep. Choose another --out.")


class SweepState:
    """A sweep keeps the settings that it began with, even where Troupe's defaults have changed since."""

    def __init__(self, folder: RunFolder, agent: str, layers: Sequence[Layer], options: SweepConfig) -> None:
        self._folder, self._agent, self.layers = folder, agent, list(layers)
        self.ranking = Ranking(options.metric, options.minimize, options.whole_curve)
        run, config = settle_run(agent, layers)
        settings = _as_mapping(run, config)
        given = sorted({key.partition(".")[0].replace("-", "_") for layer in layers for key in layer.values})
        search = {name: list(each) if isinstance(each, range) else each for name, each in options.search.items()}
        plan = {"search": plain(search), "seeds": options.seeds, **settings}
        ranking = {name: getattr(options, name) for name in ("metric", "minimize", "whole_curve")}
        new: dict[str, Any] = {"ranking": ranking, "population": options.population}
        self._stored: dict[str, Any] = {"plan": plan, "given": given, "lengths": [run.steps], **new}
        self._stored |= {"trials": [], "pauses": [], "copies": []}
        data = {field: fingerprint(settings[field]) for field in DATA_FIELDS if settings[field]}
        if (folder.path / SWEEP).exists():
            stored = read_sweep(folder.path)
            is_an_older_search = stored["format"] < FORMAT_VERSION and not stored.get("population")
            if is_an_older_search and (best := read_winner(folder.path)[0]):
                write_results(folder.handle, best, None)  # today's sweep.json holds no scores from which to tell it
            self._stored = stored if stored["format"] == FORMAT_VERSION else upgrade(folder.path, stored)
            searched = self._check_plan(plan, options.population, config)
            self._follow_data(data, settings)
            self._check_ranking(new["ranking"])
            before = self._stored["plan"]["steps"]
            if "steps" in given and run.steps >= self._stored["lengths"][0]:
                self._stored["plan"]["steps"] = run.steps
            self._keep_settings(settings, {*given, *self._stored.get("given", ())}, searched)
            if self._stored["plan"]["steps"] != before and "steps" not in searched:
                last_pause = (self.pauses[-1][1] if self.pauses else 0) if options.population else None
                self._stored["lengths"] = change_length(self._runs(), self._stored["lengths"], run.steps, last_pause)
            self._stored["plan"]["seeds"] = options.seeds
        self._stored["data"] = self._stored.get("data", {}) | {field: each for field, each in data.items() if each}
        self._stored |= new | {"format": FORMAT_VERSION}

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Each trial's proposed `values` and the decisions about it. Of a population, its members as they began."""
        return self._stored["trials"]

    @property
    def pauses(self) -> list[list[int]]:
        """For each pause at which a population has chosen its copies, the steps at which it was due and came."""
        return self._stored["pauses"]

    @property
    def copies(self) -> list[dict[str, Any]]:
        """The copies that a population has chosen at its last pause, until they are all made."""
        return self._stored["copies"]

    @property
    def earlier_steps(self) -> tuple[int, ...]:
        """Where its runs ended before it was given more steps."""
        return tuple(length for length in self._stored["lengths"] if length < self._stored["plan"]["steps"])

    def score_without_a_run(self, place: str) -> float | None:
        """The score that an earlier format recorded for a run whose folder can no longer give it."""
        kept = self._stored.get("scores_without_runs")
        holds = kept and (kept["steps"], kept["ranking"]) == (self._stored["plan"]["steps"], self._stored["ranking"])
        return kept["scores"].get(place) if kept and holds else None

    def save(self) -> None:
        write_atomically(self._folder.handle / SWEEP, json.dumps(self._stored, indent=1))

    def forget_if_unbegun(self) -> None:
        """So that the corrected command can use the folder."""
        trials = list(self._folder.handle.glob("trial-*"))
        if not any(any(each.iterdir()) for each in trials) and not any(self._folder.handle.glob("member-*")):
            for each in trials:
                each.rmdir()
            (self._folder.handle / SWEEP).unlink()

    def _check_plan(self, plan: Mapping[str, Any], population: int | None, config: Any) -> Collection[str]:
        """Refuse another agent, search or population. Return the names of the searched fields."""
        stored = self._stored["plan"]
        for key in ("agent", "loss"):  # by which the search is read
            if stored.get(key) != plan[key]:
                raise self._conflict(key, stored.get(key), plan[key])
        if stored["seeds"] > plan["seeds"] and not population and self._has_a_trial_with_all_seeds():
            raise self._conflict("seeds", stored["seeds"], plan["seeds"])
        if self._stored["population"] != population:
            raise self._conflict("population", self._stored["population"], population)
        before, now = (SearchSpace(each["search"], config, self._agent).fields for each in (stored, plan))
        if before != now:
            raise self._conflict("search", stored["search"], plan["search"])
        return now.keys()

    def _has_a_trial_with_all_seeds(self) -> bool:
        """Until one has, the number of seeds may have been a mistake, and can be lowered again."""
        plan = self._stored["plan"]
        seeds = range(plan["seed"], plan["seed"] + plan["seeds"])
        return any(
            all(RunFolder(self._folder.path / trial_place(number, seed)).summary_file.exists() for seed in seeds)
            for number in range(len(self.trials))
        )

    def _runs(self) -> list[StoredRun]:
        paths = sorted([*self._folder.path.glob("trial-*/seed-*"), *self._folder.path.glob("member-*")])
        return [stored for path in paths if (stored := StoredRun.of(RunFolder(path)))]

    def _check_ranking(self, ranking: Mapping[str, Any]) -> None:
        """The runs' logs hold every metric, so they can be ranked anew, unless the ranking has chosen copies."""
        if self._stored["ranking"] == ranking or not self.pauses:
            return
        if self.copies or any(change.copied for each in self._runs() for change in each.changes):
            raise self._conflict("the ranking", self._stored["ranking"], ranking)

    def _follow_data(self, fingerprints: Mapping[str, str | None], settings: Mapping[str, Any]) -> None:
        """Data is known by its content, so it may move but not change."""
        for field, before in self._stored.get("data", {}).items():
            if fingerprints.get(field) == before:
                self._stored["plan"][field] = settings[field]
            elif fingerprints.get(field):
                raise TroupeError(
                    f"{settings[field]} is not the {field} that the sweep in {self._folder.path} began with: its "
                    "content differs. Name the original, or choose another --out."
                )

    def _keep_settings(self, now: Mapping[str, Any], given: set[str], searched: Collection[str]) -> None:
        stored = {key: value for key, value in self._stored["plan"].items() if key not in ("search", "seeds")}
        before = _as_mapping(*load_config(stored, str(self._folder.path / SWEEP)))
        kept = {key: value for key, value in before.items() if value != now[key] and key not in searched}
        for key, value in kept.items():
            if key in given:
                raise self._conflict(key, value, now[key])
        if kept:
            named = ", ".join(f"{key} {value} (not {now[key]})" for key, value in kept.items())
            warn(f"the sweep in {self._folder.path} goes on as it began, with {named}.")
            self.layers.insert(0, Layer(kept))

    def _conflict(self, key: str, before: Any, now: Any) -> TroupeError:
        cure = "Ask for at least as many, or choose" if key in ("seeds", "steps") else "Choose"
        return TroupeError(f"the sweep in {self._folder.path} has {key} {before}, not {now}. {cure} another --out.")


def _as_mapping(run: Any, config: Any) -> dict[str, Any]:
    return plain(values_of(run, config))
