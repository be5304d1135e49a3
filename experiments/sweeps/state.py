"""`sweep.json`: what a sweep was asked to do, and its trials so far."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...configs.catalog import config_type
from ...configs.layers import Layer, all_settings, load_config
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError, warn
from ...runtime.files import write_atomically
from ..storage.data_records import DATA_FIELDS, fingerprint
from ..storage.run_folder import FORMAT_VERSION, RunFolder, check_format
from ..training.launch import settle_run
from .search_space import SearchSpace

_FILE = "sweep.json"


def refuse_if_no_sweep(folder: Path) -> None:
    if not folder.exists() or (folder / _FILE).exists():
        return
    if not folder.is_dir() or {entry.name for entry in folder.iterdir()} - {".lock", f".{_FILE}.partial"}:
        raise TroupeError(f"{folder} already exists and is no sweep. Choose another --out.")


class SweepState:
    """A sweep keeps the settings that it began with, even where Troupe's defaults have changed since."""

    def __init__(
        self, folder: RunFolder, agent: str, layers: Sequence[Layer], search: Mapping[str, Any], seeds: int
    ) -> None:
        self._folder, self._agent, self.layers = folder, agent, list(layers)
        settings = _as_mapping(*settle_run(agent, layers))
        given = sorted({key.replace("-", "_") for layer in layers for key in layer.values})
        searched = {name: list(values) if isinstance(values, range) else values for name, values in search.items()}
        plan = {"search": plain(searched), "seeds": seeds, **settings}
        self._stored: dict[str, Any] = {"format": FORMAT_VERSION, "plan": plan, "given": given, "trials": []}
        data = {field: fingerprint(settings[field]) for field in DATA_FIELDS if settings[field]}
        if (folder.path / _FILE).exists():
            self._stored = _read(folder.path / _FILE)
            self._check_plan(plan)
            self._follow_data(data, settings)
            self._keep_settings(settings, {*given, *self._stored.get("given", ())})
        self._stored["data"] = self._stored.get("data", {}) | {field: each for field, each in data.items() if each}
        if all("failure" in trial for trial in self.trials):
            self.trials.clear()  # the fault lay outside the search, and may have been mended

    @property
    def trials(self) -> list[dict[str, Any]]:
        return self._stored["trials"]

    def save(self) -> None:
        write_atomically(self._folder.handle / _FILE, json.dumps(self._stored, indent=1))

    def forget_if_unbegun(self) -> None:
        """So that the corrected command can use the folder."""
        trials = list(self._folder.handle.glob("trial-*"))
        if not any(any(each.iterdir()) for each in trials):
            for each in trials:
                each.rmdir()
            (self._folder.handle / _FILE).unlink()

    def _check_plan(self, plan: Mapping[str, Any]) -> None:
        stored, known = self._stored["plan"], all_settings(config_type(self._agent))
        for key in ("agent", "seeds"):
            if stored[key] != plan[key]:
                raise self._conflict(key, stored[key], plan[key])
        before, now = (SearchSpace(each["search"], known, self._agent).fields for each in (stored, plan))
        if before != now:
            raise self._conflict("search", stored["search"], plan["search"])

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

    def _keep_settings(self, now: Mapping[str, Any], given: set[str]) -> None:
        stored = {key: value for key, value in self._stored["plan"].items() if key not in ("search", "seeds")}
        before = _as_mapping(*load_config(stored, str(self._folder.path / _FILE)))
        kept = {key: value for key, value in before.items() if value != now[key]}
        for key, value in kept.items():
            if key in given:
                raise self._conflict(key, value, now[key])
        if kept:
            named = ", ".join(f"{key} {value} (not {now[key]})" for key, value in kept.items())
            warn(f"the sweep in {self._folder.path} goes on as it began, with {named}.")
            self.layers.insert(0, Layer(kept))

    def _conflict(self, key: str, before: Any, now: Any) -> TroupeError:
        return TroupeError(f"the sweep in {self._folder.path} has {key} {before}, not {now}. Choose another --out.")


def _as_mapping(run: Any, config: Any) -> dict[str, Any]:
    return plain(values_of(run, config))


def _read(file: Path) -> dict[str, Any]:
    try:
        state = json.loads(file.read_bytes())
        check_format(state["format"], file.parent)
        if {"agent", "seeds", "search"} <= state["plan"].keys() and isinstance(state["trials"], list):
            return state
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise TroupeError(f"{file} is damaged. Its runs are whole, but the sweep needs another --out.")
