"""The folder that holds a run: its config, its summary, and the lock that keeps writers apart."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ...configs.layers import Layer
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import dump_yaml, read_mapping
from ...runtime.errors import TroupeError, warn
from ...runtime.files import write_atomically

FORMAT_VERSION = 1
_LOCK = ".lock"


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

    def __fspath__(self) -> str:
        return str(self.folder)


def check_format(version: Any, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TroupeError(
            f"{path} has format {version}, from a newer Troupe; this one reads up to {FORMAT_VERSION}. Upgrade Troupe."
        )


@functools.cache  # reading them takes a good part of a second
def _packages() -> dict[str, str]:
    described = (each.metadata for each in importlib.metadata.distributions())
    return dict(sorted((each["Name"], each["Version"]) for each in described if each["Name"]))


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:60]


def unused_path(parent: str, run: RunConfig) -> Path:
    source = slug(run.env or Path(run.dataset or "").stem)
    stem = f"{slug(run.agent)}-{source}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path(parent).mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path(parent, stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config_file, self.metrics_file = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.summary_file = self.path / "checkpoints", self.path / "summary.json"
        self._manifest = self.path / "run.json"

    @property
    def resume_command(self) -> str:
        return shlex.join(["troupe", "resume", str(self.path)])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = filelock.FileLock(self.path / _LOCK, timeout=0).acquire()
        except filelock.Timeout:
            raise TroupeError(f"another process is writing to {self.path}. Stop it first.") from None
        with lock:
            yield

    @contextlib.contextmanager
    def created(self, run: RunConfig, config: Any) -> Iterator[None]:
        """Make the folder and hold its lock."""
        self._refuse_if_used()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            self._refuse_if_used()
            self.write_config(run, config)
            yield

    def move_aside_if_used(self) -> None:
        """Free the name of an earlier run, and keep that run in a hidden folder beside it."""
        if self.config_file.is_file() and self._manifest.is_file():
            earlier, name = self.path.absolute().parent / ".earlier", self.path.absolute().name
            earlier.mkdir(exist_ok=True)
            aside = next(path for count in itertools.count(1) if not (path := earlier / f"{name}-{count}").exists())
            with self.locked():
                self.path.rename(aside)
            warn(f"the run that was in {self.path} is now in {aside}.")

    def discard(self, keep_folder: bool) -> None:
        """Remove a run that failed with nothing logged or saved, so that the corrected command can use its folder."""
        for entry in self.path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not keep_folder:
            self.path.rmdir()

    def write_config(self, run: RunConfig, config: Any) -> None:
        write_atomically(self.config_file, dump_yaml(values_of(run, config)))

    def record_start(self, run_id: str, devices: str) -> None:
        """Note the devices, and the versions of the packages, that this start, or restart, runs on."""
        manifest = self.manifest() or {"format": FORMAT_VERSION, "id": run_id, "starts": []}
        start = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "python": platform.python_version()}
        manifest["starts"].append(start | {"devices": devices, "packages": _packages()})
        write_atomically(self._manifest, json.dumps(manifest, indent=1))

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._manifest.read_bytes())
            check_format(manifest["format"], self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, KeyError, TypeError):
            raise TroupeError(f"{self._manifest} is damaged. It only records versions, so you may delete it.") from None
        return manifest

    def read_config(self) -> Layer:
        self.manifest()
        if not self.config_file.is_file():
            problem = "has no config.yaml" if self.path.exists() else "does not exist"
            raise TroupeError(f"{self.path} is not a run folder: it {problem}.")
        values = read_mapping(self.config_file)
        if not isinstance(values.get("agent"), str):
            raise TroupeError(f"{self.config_file} does not name its agent.")
        return Layer(values, str(self.config_file), is_stored=True)

    def write_summary(self, result: Result) -> None:
        summary = {key: value for key, value in dataclasses.asdict(result).items() if key != "folder"}
        write_atomically(self.summary_file, json.dumps(summary, indent=1) + "\n")

    def read_summary(self) -> Result | None:
        if not self.summary_file.is_file():
            return None
        return Result(self.path, **json.loads(self.summary_file.read_bytes()))

    def _refuse_if_used(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or {each.name for each in self.path.iterdir()} - {_LOCK}):
            resumable = f", or go on with `{self.resume_command}`" if self.config_file.exists() else ""
            raise TroupeError(f"{self.path} already exists, and is never overwritten. Choose another --out{resumable}.")


def saved_in(checkpoints: Path) -> list[Path]:
    """Oldest first."""
    entries = checkpoints.iterdir() if checkpoints.is_dir() else ()
    return sorted((path for path in entries if path.name.isdecimal()), key=lambda path: int(path.name))
