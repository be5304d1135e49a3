"""Finds stored runs, and groups those that differ only in their seed."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...configs.catalog import BUILT_IN
from ...configs.hyperparameters import OF_THE_LOSS, as_fields, describe_hyperparameters
from ...configs.layers import settle
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.references import is_scripted, references_in
from ..storage.changes import read_changes, undoing
from ..storage.data_records import fingerprints
from ..storage.run_folder import RERUN, SWEEP, RunFolder
from ..storage.sweep_file import searched_by_its_population
from .comparison import Baseline

Folders = PathLike | Sequence[PathLike]
# These settings do not separate groups. Apart from the seed, they only say how a run is watched and stored.
_IGNORED = {"seed", "loggers", "log_every", "eval_every", "checkpoint_seconds", "keep_checkpoints"}
_IGNORED |= {"debug", "timeout", "env_timeout", "max_restarts", "key", "open_server", "ray_address", "ray_resources"}


@dataclass(frozen=True, eq=False)
class FoundRun:
    """A stored run. `compare` fills in its `score` and `steps`."""

    folder: RunFolder
    config: dict[str, Any]
    label: str | None  # the user's name for the folder under which the run was found
    score: float = math.nan  # -inf if the run failed, and NaN if it has no score
    steps: int | None = None  # None unless the run finished

    @property
    def source(self) -> str:
        return str(self.config.get("env") or self.config.get("dataset"))

    def failure(self) -> str | None:
        """Returns the first line of the error that ended the run, if one did."""
        message = self.folder.read_failure()
        return None if message is None else message.strip().partition("\n")[0] or "no reason was given."


Group = list[FoundRun]


def split_by(runs: Iterable[FoundRun], key: Callable[[FoundRun], Any]) -> dict[Any, Group]:
    """Splits runs by a key, and sorts the keys."""
    return {value: list(members) for value, members in itertools.groupby(sorted(runs, key=key), key)}


def by_seed(runs: Iterable[FoundRun]) -> list[Group]:
    """Returns the runs of each seed. Those are not independent, so callers average them."""
    return list(split_by(runs, lambda run: run.config.get("seed", 0)).values())


def task_of(run: FoundRun, metric: str) -> str:
    """Names the environment and its arguments, since scores are comparable only where both are the same."""
    arguments = run.config.get("env_args") or {}
    if metric.removeprefix("best_").startswith("eval"):
        arguments = arguments | (run.config.get("eval_env_args") or {})
    return " ".join([run.source, *(f"{key}={value}" for key, value in sorted(arguments.items()))])


def describe_size(runs: Group) -> str:
    count = len(by_seed(runs))
    seeds = f"{count} seed" + ("s" if count > 1 else "")
    return seeds if len(runs) == count else f"{len(runs)} runs of {seeds}"


def split_players(folders: Folders, against: Any) -> tuple[list[PathLike], list[Any]]:
    """Returns the folders, and apart from them the functions that are named among them or in `against`."""
    named, others = (
        [*each] if isinstance(each, Iterable) and not isinstance(each, str) else [each]
        for each in (folders, against or ())
    )
    are_players = [is_scripted(each) and not (each == "random" and os.path.exists(each)) for each in named]
    own = [each for each, is_player in zip(named, are_players, strict=True) if not is_player]
    return own, [*itertools.compress(named, are_players), *others]


def baselines_of(players: Sequence[Any], run: FoundRun, metric: str) -> list[Baseline]:
    if not players:
        return []
    from .players import baselines_for  # This loads JAX, which comparing runs does without.

    return baselines_for(players, run.config, metric)


def find_runs(folders: Folders, labels: str | Sequence[str] = ()) -> tuple[list[FoundRun], list[str]]:
    """Returns each run in or under `folders` once, and a note for each run that cannot be read."""
    paths = [Path(folders)] if isinstance(folders, str | os.PathLike) else [*map(Path, folders)]
    labels = [labels] if isinstance(labels, str) else labels
    if not paths:
        raise TroupeError("name at least one folder of runs.")
    if labels and len(labels) != len(paths):
        raise TroupeError(f"give one label for each folder: there are {len(labels)} for {len(paths)}.")
    runs: dict[Path, FoundRun] = {}
    data_names: dict[str, str] = {}
    notes = []
    for path, label in itertools.zip_longest(paths, labels):
        if not (inside := list(_runs_under(path))):
            raise TroupeError(f"{path} {'holds no run' if path.exists() else 'does not exist'}.")
        for folder in inside:
            try:
                config = _first_settings(folder)
                # Data is known by its content. It keeps its name if it moves, and other data at its path gets another.
                for field, fingerprint in fingerprints(folder).items():
                    name = str(config.get(field))
                    unused_name = f"{name}#{fingerprint[:8]}" if name in data_names.values() else name
                    config[field] = data_names.setdefault(fingerprint, unused_name)
            except TroupeError as error:
                notes.append(f"left out {folder.path}: {error}")
                continue
            if (first := runs.setdefault(folder.path.resolve(), FoundRun(folder, config, label))).label != label:
                raise TroupeError(f"{folder.path} is under the folders of both '{first.label}' and '{label}'.")
    if not runs:
        raise TroupeError(" ".join(["no run can be read:", *notes]))
    return list(runs.values()), notes


def group_runs(runs: Group, has_result: Callable[[FoundRun], bool] = lambda _: True) -> dict[str, Group]:
    """Returns the groups by label, leaving out those in which no run has a result.

    A label is the user's label or the agent's name, followed by the settings that tell the group from its namesakes.
    """
    labels = {}
    for name, namesakes in split_by(runs, lambda run: run.label or run.config["agent"]).items():
        by_agent = split_by(namesakes, lambda run: run.config["agent"])
        for agent, members in by_agent.items():
            for run, differences in zip(members, _differences(members), strict=True):
                labels[run] = " ".join([name, *([agent] if len(by_agent) > 1 else []), *differences])
    groups = split_by(runs, labels.get)
    kept = [run for group in groups.values() if any(map(has_result, group)) for run in group]
    return groups if len(kept) == len(runs) else group_runs(kept)


def _differences(runs: Group) -> list[list[str]]:
    """Returns for each run the settings in which these runs differ, as `key=value`."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key not in _IGNORED)
    columns = {key: [run.config.get(key) for run in runs] for key in keys}
    starts = {(run.config.get("seed", 0), run.config["init_from"]) for run in runs if run.config.get("init_from")}
    # Warm starts in which each seed has a source of its own are one experiment.
    if 1 < len(starts) == len({seed for seed, _ in starts}) == len({source for _, source in starts}):
        columns["init_from"] = [source and "each seed's own" for source in columns["init_from"]]
    texts = {key: column for key, values in columns.items() if len(set(column := _shorten(values))) > 1}
    return [[f"{key}={column[index]}" for key, column in texts.items()] for index in range(len(runs))]


def _shorten(values: Sequence[Any]) -> list[str]:
    """Writes each value as text, with rounding unless that would make different values look alike."""
    values = [values[values.index(value)] for value in values]  # so that 1 and 1.0 are spelled the same way
    short, exact = [f"{x:.3g}" if isinstance(x, float) else str(x) for x in values], [*map(repr, values)]
    return short if len(set(short)) == len(set(exact)) else exact


def _runs_under(path: Path) -> Iterator[RunFolder]:
    visited = set()
    for parent, children, files in os.walk(path, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in visited
        visited.add(real)
        is_run = not {"metrics.jsonl", "run.json", "failure.json"}.isdisjoint(files)
        # A sweep reruns its winner on new seeds, which must not be pooled with the seeds that chose it.
        skipped = {".earlier", *(["checkpoints", "wandb"] if is_run else []), *([RERUN] if SWEEP in files else [])}
        children[:] = sorted(set(children) - skipped) if is_new else []
        if is_run and is_new:
            yield RunFolder(parent)


def _first_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns the settings that a run began with, and says how they changed. It imports no user's code."""
    stored = folder.read_config()
    is_built_in = stored.values["agent"] in BUILT_IN and not references_in({"add": stored.values.get("add")})
    values = plain(values_of(*settle(stored.values["agent"], [stored])) if is_built_in else stored.values)
    changes = read_changes(folder)
    values |= as_fields(SimpleNamespace(**values), undoing(changes))
    of_the_loss = values.pop(OF_THE_LOSS, {})
    values |= {f"{OF_THE_LOSS}.{key}": value for key, value in of_the_loss.items()}
    if searched := searched_by_its_population(folder.path):  # a member has had several values of these
        return values | dict.fromkeys(searched, "searched") | {"member": folder.path.name.removeprefix("member-")}
    # A callback's changes do not count, because they follow from the settings as a schedule does.
    resumed = [f"{describe_hyperparameters(each.after)} at {each.steps:,}" for each in changes if each.by == "resume"]
    by_a_population = ["by its population"] if any(each.by == "sweep" for each in changes) else []
    return values | {"changed": "; ".join(by_a_population + resumed) or "no"}
