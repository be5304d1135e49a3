"""Makes a run's folder, and reads and writes the small JSON records in it. docs/reference/runs.md has the layout."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import platform
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ...configs.layers import Layer, load_config
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import dump_yaml, read_mapping
from ...runtime.errors import TroupeError, warn
from ...runtime.files import write_atomically
from .folder_handle import LOCK, Folder

CHECKPOINTS, TENSORBOARD, RESERVE = "checkpoints", "tensorboard", ".reserve"
METRICS, SUMMARY, DATA = "metrics.jsonl", "summary.json", "data.json"
SWEEP, RERUN = "sweep.json", "rerun"  # in a sweep's folder
OWN_EVENTS = "events.out.tfevents.*.troupe"  # the files that Troupe writes for TensorBoard
NUMBER = "[0-9]{6}|[1-9][0-9]{6,}"  # the name of a checkpoint
_OWN_FOLDERS = ("start", "wandb", ".reverb")
_CONFIG, _MANIFEST, _FAILURE = "config.yaml", "run.json", "failure.json"
Parsed = TypeVar("Parsed")


class DamagedRecordError(TroupeError):
    """A JSON record cannot be parsed, or lacks a key."""


def read_record(path: Path, parse: Callable[[Any], Parsed], cure: str, newest_format: int = 1) -> Parsed | None:
    """Return what `parse` makes of a JSON record, or None if there is no file. `cure` is the advice for damage."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > newest_format:
            raise TroupeError(
                f"{path} has format {stored['format']}, from a newer Troupe; this one reads up to {newest_format}. "
                "Upgrade Troupe."
            )
        return parse(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedRecordError(f"{path} is damaged. {cure}") from None


def write_record(path: Path, content: dict[str, Any], version: int = 1) -> None:
    write_atomically(path, json.dumps({"format": version} | content, indent=1) + "\n")


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. `summary.json` holds the same fields, but for the folder."""

    folder: Path
    env_steps: int
    learner_steps: int
    skipped_updates: int
    episodes: int
    eval_return: float | None  # of the final parameters; None without evaluation
    best_eval_return: float | None
    train_seconds: float
    params_sha256: str
    reached_target: bool
    eval_cut_episodes: int | None = None  # of those behind `eval_return`, how many were cut at `eval_max_steps`
    random_return: float | None = None  # on the same episodes; None after a quiet call from Python, or in a sweep
    beats_random: bool | None = None  # whether `eval_return` lies two standard errors above that
    kept_budget: bool | None = None  # whether the final evaluation kept every budget; None without one
    estimated_return: float | None = None  # of the final parameters, in a run on a dataset without an environment

    @property
    def verdict(self) -> str | None:
        """A sentence for a run that has ended over its budget, or no better than random play. Otherwise None."""
        if self.kept_budget is False and self.best_eval_return is None:
            return "No evaluation kept the budget, so this run has no best policy. Train longer, or raise the budget."
        if self.kept_budget is False:
            return "The last policy is over its budget. Use --checkpoint best, which kept it."
        if self.beats_random is not False:
            return None
        command = shlex.join(["troupe", "diagnose", str(self.folder)])
        return f"The policy is no better than random play, which returns {self.random_return:.4g}. See why: {command}"

    def __fspath__(self) -> str:
        return str(self.folder)


def summary_of(result: Result) -> dict[str, Any]:
    return {key: value for key, value in vars(result).items() if key != "folder"}


class RunFolder(Folder):
    """Reads and writes a run's config, its summary or failure, and `run.json`."""

    @property
    def config_file(self) -> Path:
        return self.path / _CONFIG

    @property
    def metrics_file(self) -> Path:
        return self.path / METRICS

    @property
    def checkpoints(self) -> Path:
        return self.path / CHECKPOINTS

    @property
    def summary_file(self) -> Path:
        return self.path / SUMMARY

    @property
    def resume_command(self) -> str:
        return shlex.join(["troupe", "resume", str(self.path)])

    @contextlib.contextmanager
    def created(self, run: RunConfig, config: Any) -> Iterator[None]:
        """Make the folder, write the config, and hold the lock."""
        self._refuse_if_used()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            self._refuse_if_used()
            self.write_config(run, config)
            yield

    def move_aside_if_used(self) -> None:
        """Free the name of an earlier run, and keep that run in a hidden folder beside it."""
        if self.config_file.is_file() and (self.path / _MANIFEST).is_file():
            earlier, name = self.path.absolute().parent / ".earlier", self.path.absolute().name
            earlier.mkdir(exist_ok=True)
            aside = next(path for count in itertools.count(1) if not (path := earlier / f"{name}-{count}").exists())
            with Folder(self.path).locked():  # through another object, so that this one does not follow the move
                self.path.rename(aside)
            warn(f"the run that was in {self.path} is now in {aside}.")

    def discard(self, keep_folder: bool) -> None:
        """Remove Troupe's own files of a run that failed at its start, so that the folder can be used again."""
        handle = self.handle
        for name in _OWN_FOLDERS:
            shutil.rmtree(handle / name, ignore_errors=True)
        for name in (_CONFIG, _MANIFEST, DATA, METRICS, RESERVE, LOCK, f"{TENSORBOARD}/{OWN_EVENTS}"):
            for path in handle.glob(name):
                path.unlink()
        for path in (handle / CHECKPOINTS, handle / TENSORBOARD, *([] if keep_folder else [self.path])):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        self._stop_following()  # so that no later error is blamed on the folder's loss

    def read_config(self) -> Layer:
        self.manifest()  # it refuses a newer format
        if not self.config_file.is_file():
            problem = "has no config.yaml" if self.path.exists() else "does not exist"
            if runs := runs_of_sweep(self.path):
                problem = f"is a sweep. Repeat its command to go on with it, or name one of its runs, such as {runs[0]}"
            raise TroupeError(f"{self.path} is not a run folder: it {problem}.")
        values = read_mapping(self.config_file)
        if not isinstance(values.get("agent"), str):
            raise TroupeError(f"{self.config_file} does not name its agent.")
        return Layer(values, str(self.config_file), is_stored=True)

    def load_configs(self) -> tuple[RunConfig, Any]:
        """Return the run's config and its agent's, as they are stored."""
        return load_config(self.read_config().values, str(self.config_file))

    def write_config(self, run: RunConfig, config: Any) -> None:
        write_atomically(self.handle / _CONFIG, dump_yaml(values_of(run, config)))

    def manifest(self) -> dict[str, Any]:
        """Return the content of `run.json`, which is empty before the run's first start."""
        return read_record(self.path / _MANIFEST, dict, "It only records versions, so you may delete it.") or {}

    def record_start(self, run_id: str, devices: str, only_if_new: bool = False) -> None:
        """Note the devices and package versions of this start. `only_if_new` skips it if they have not changed."""
        manifest = self.manifest() or {"id": run_id, "starts": []}
        start = {"python": platform.python_version(), "devices": devices, "packages": _packages()}
        if not (only_if_new and any(start.items() <= each.items() for each in manifest["starts"][-1:])):
            manifest["starts"].append({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z")} | start)
            write_record(self.handle / _MANIFEST, manifest)

    def record_rewind(self) -> None:
        """Note that rows of metrics are about to be dropped, since a logger elsewhere may not be able to drop them."""
        if manifest := self.manifest():
            write_record(self.handle / _MANIFEST, manifest | {"rewinds": manifest.get("rewinds", 0) + 1})

    def count_starts(self) -> int:
        return len(self.manifest().get("starts", ()))

    def read_summary(self) -> Result | None:
        return Result(self.path, **json.loads(self.summary_file.read_bytes())) if self.summary_file.is_file() else None

    def write_summary(self, result: Result) -> None:
        write_atomically(self.handle / SUMMARY, json.dumps(summary_of(result), indent=1) + "\n")
        self.clear_failure()

    def read_failure(self) -> str | None:
        """Return the error that ended the run. A run that is finished, under way, stopped or killed has none."""
        try:
            return read_record(self.path / _FAILURE, lambda stored: str(stored["error"]), "So the cause is unknown.")
        except DamagedRecordError as error:
            return str(error)

    def write_failure(self, error: Exception) -> None:
        cause = self.readable(error) if isinstance(error, TroupeError) else repr(error)
        write_record(self.handle / _FAILURE, {"error": cause})

    def clear_failure(self) -> None:
        (self.handle / _FAILURE).unlink(missing_ok=True)

    def clear_outcome(self) -> None:
        """Mark the run as under way again: neither finished nor failed."""
        (self.handle / SUMMARY).unlink(missing_ok=True)
        self.clear_failure()

    def _refuse_if_used(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or {each.name for each in self.path.iterdir()} - {LOCK}):
            resumable = f", or go on with `{self.resume_command}`" if self.config_file.exists() else ""
            raise TroupeError(f"{self.path} already exists, and is never overwritten. Choose another --out{resumable}.")


def run_name(run: RunConfig) -> str:
    """Return a folder name made of the run's agent and its environment or dataset."""
    parts = run.agent, run.env or Path(run.dataset or "").stem
    return "-".join(re.sub(r"[^\w.-]+", "-", part).strip("-.")[:60] for part in parts)


def unused_path(parent: str, run: RunConfig) -> Path:
    """Make a new folder in `parent`, named for the run and the time."""
    stem = f"{run_name(run)}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path(parent).mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path(parent, stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def runs_of_sweep(sweep: Path) -> list[Path]:
    return sorted([*sweep.glob("trial-*/seed-*"), *sweep.glob("member-*")])


def saved_in(checkpoints: Path) -> list[Path]:
    """Return the checkpoints in this folder, oldest first."""
    entries = checkpoints.iterdir() if checkpoints.is_dir() else ()
    return sorted((path for path in entries if re.fullmatch(NUMBER, path.name)), key=lambda path: int(path.name))


@functools.cache  # reading the versions takes a good part of a second
def _packages() -> dict[str, str]:
    described = (each.metadata for each in importlib.metadata.distributions())
    return dict(sorted((each["Name"], each["Version"]) for each in described if each["Name"]))
