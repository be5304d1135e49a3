"""Finds the settings of a run or a sweep that differ from the defaults, and the command that repeats it."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...configs.hyperparameters import as_fields
from ...configs.layers import all_settings, load_config, preset_for
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ..storage.changes import read_changes, undoing
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import read_sweep


class Difference(NamedTuple):
    name: str
    value: str
    default: str
    help: str


class Repetition(NamedTuple):
    differences: list[Difference]
    command: str


def repetition_of_run(folder: RunFolder) -> Repetition:
    """The command has the settings with which the run began, since a later change came from a resume or a callback."""
    values = plain(values_of(*folder.load_configs()))
    return _repetition("train", values | as_fields(SimpleNamespace(**values), undoing(read_changes(folder))), {})


def repetition_of_sweep(folder: Path) -> Repetition:
    stored = read_sweep(folder)
    plan, ranking = dict(stored["plan"]), stored.get("ranking", {})
    own = {"search": plan.pop("search"), "seeds": plan.pop("seeds")}
    own |= {"population" if any(folder.glob("member-*")) else "trials": len(stored["trials"])} if own["search"] else {}
    own |= {name: ranking.get(name) for name in ("metric", "minimize", "whole_curve")}
    own |= {"prune": any("checked_at" in each for each in stored["trials"]) and "population" not in own}
    return _repetition("sweep", plan, {name: value for name, value in own.items() if value and value != "eval_return"})


def _repetition(command: str, stored: Mapping[str, Any], own: Mapping[str, Any]) -> Repetition:
    run, config = load_config(stored, "the stored settings")
    values, known = plain(values_of(run, config)), all_settings(type(config))
    left_out = {"agent", "preset", *own.get("search", ())}
    changed = {
        name: each for name, each in values.items() if name not in left_out and each != plain(known[name].default)
    }
    # Whatever a preset gave is among the flags, so no preset may add to them.
    flags = changed | ({"preset": "none"} if preset_for(run.agent, run.env).values else {}) | dict(own)
    words = [word for name, value in flags.items() for word in _flag(name, value)]
    differences = [
        Difference(name, _text(changed[name]), _text(known[name].default), known[name].help) for name in changed
    ]
    return Repetition(differences, shlex.join(["troupe", command, run.agent, *words]))


def _flag(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if value and isinstance(value, list) and all(str(each).isalnum() for each in value):
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}={text}"] if (text := _text(value)).startswith("-") else [f"--{flag}", text]


def _text(value: Any) -> str:
    return (
        "none" if value is None else value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)
    )
