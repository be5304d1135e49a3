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
from ...runtime.errors import FolderBusyError, TroupeError, warn
from ...runtime.files import write_atomically
from .folder_handle import FolderHandle

FORMAT_VERSION = 1
CHECKPOINTS, TENSORBOARD, RESERVE = "checkpoints", "tensorboard", ".reserve"
METRICS, SUMMARY, DATA = "metrics.jsonl", "summary.json", "data.json"
SWEEP, RERUN = "sweep.json", "rerun"  # in a sweep's folder
OWN_EVENTS = "events.out.tfevents.*.troupe"  # the files that Troupe writes for TensorBoard
NUMBER = "[0-9]{6}|[1-9][0-9]{6,}"  # the name of a checkpoint
_OWN_FOLDERS = ("start", "wandb", ".reverb")
_CONFIG, _MANIFEST, _FAILURE, _LOCK = "config.yaml", "run.json", "failure.json", ".lock"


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

    def __fspath__(self) -> str:
        return str(self.folder)


def check_format(version: Any, path: Path, newest: int = FORMAT_VERSION) -> None:
    if isinstance(version, int) and version > newest:
        raise TroupeError(
            f"{path} has format {version}, from a newer Troupe; this one reads up to {newest}. Upgrade Troupe."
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
    """While it is `locked` or `followed`, its paths follow the folder if that is moved. Write under `handle`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._held: FolderHandle | None = None

    @property
    def path(self) -> Path:
        return self._held.location() if self._held else self._path

    @property
    def handle(self) -> Path:
        """A path that leads to no other folder, valid on this host. It raises `FolderLostError` if this one is gone."""
        return self._held.handle() if self._held else self._path

    def check(self) -> Path:
        """`path`, once it is known to be the folder that was locked."""
        _ = self.handle
        return self.path

    def readable(self, message: object) -> str:
        """`message`, with the folder's name in place of its handle."""
        return self._held.readable(str(message)) if self._held else str(message)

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
    def _manifest(self) -> Path:
        return self.path / _MANIFEST

    @property
    def resume_command(self) -> str:
        return shlex.join(["troupe", "resume", str(self.path)])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = filelock.FileLock(self.path / _LOCK, timeout=0).acquire()
        except filelock.Timeout:
            raise FolderBusyError(f"another process is writing to {self.path}. Stop it first.") from None
        with lock, self.followed():
            yield

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        """For a process that writes under a lock which it holds, or which its parent does."""
        if self._held:
            yield
            return
        self._held = held = FolderHandle(self._path, _LOCK)
        try:
            yield
        except TroupeError as error:
            error.args = (held.readable(str(error)),)
            raise
        except OSError as error:
            self.check()  # its loss says more than the call that failed on it
            error.filename = held.readable(error.filename) if isinstance(error.filename, str) else error.filename
            raise
        finally:
            self._path, self._held = held.location(), None
            held.close()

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
            with RunFolder(self.path).locked():  # this one keeps its name
                self.path.rename(aside)
            warn(f"the run that was in {self.path} is now in {aside}.")

    def discard(self, keep_folder: bool) -> None:
        """Remove a run that failed with nothing logged or saved, so that the corrected command can use its folder.

        A file that is not Troupe's stays, and the folder with it.
        """
        handle = self.handle
        remove_events(handle)
        for name in _OWN_FOLDERS:
            shutil.rmtree(handle / name, ignore_errors=True)
        for name in (CHECKPOINTS, TENSORBOARD):
            if (handle / name).is_dir() and not any((handle / name).iterdir()):
                (handle / name).rmdir()
        for name in (_CONFIG, _MANIFEST, DATA, METRICS, RESERVE, _LOCK):
            (handle / name).unlink(missing_ok=True)
        if not keep_folder and not any(handle.iterdir()):
            self.path.rmdir()
        self._held = None  # it has not been lost, so no later error is blamed on that

    def write_config(self, run: RunConfig, config: Any) -> None:
        write_atomically(self.handle / _CONFIG, dump_yaml(values_of(run, config)))

    def record_start(self, run_id: str, devices: str, only_if_new: bool = False) -> None:
        """Note the devices, and the versions of the packages, that this start, or restart, runs on.

        With `only_if_new`, nothing is noted if they are those of the start before.
        """
        manifest = self.manifest() or {"format": FORMAT_VERSION, "id": run_id, "starts": []}
        start = {"python": platform.python_version(), "devices": devices, "packages": _packages()}
        if not (only_if_new and any(start.items() <= each.items() for each in manifest["starts"][-1:])):
            manifest["starts"].append({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z")} | start)
            self._write_manifest(manifest)

    def record_rewind(self) -> None:
        """Note that rows of metrics are about to be dropped, since a logger elsewhere may not be able to drop them."""
        if manifest := self.manifest():
            self._write_manifest(manifest | {"rewinds": manifest.get("rewinds", 0) + 1})

    def count_starts(self) -> int:
        return len(self.manifest().get("starts", ()))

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
            if seed := min([*self.path.glob("trial-*/seed-*"), *self.path.glob("member-*")], default=None):
                problem = f"is a sweep. Repeat its command to go on with it, or name one of its runs, such as {seed}"
            raise TroupeError(f"{self.path} is not a run folder: it {problem}.")
        values = read_mapping(self.config_file)
        if not isinstance(values.get("agent"), str):
            raise TroupeError(f"{self.config_file} does not name its agent.")
        return Layer(values, str(self.config_file), is_stored=True)

    def write_summary(self, result: Result) -> None:
        summary = {key: value for key, value in dataclasses.asdict(result).items() if key != "folder"}
        write_atomically(self.handle / SUMMARY, json.dumps(summary, indent=1) + "\n")
        (self.handle / _FAILURE).unlink(missing_ok=True)

    def clear_outcome(self) -> None:
        """The run is under way again: neither finished nor failed."""
        for name in (SUMMARY, _FAILURE):
            (self.handle / name).unlink(missing_ok=True)

    def clear_failure(self) -> None:
        (self.handle / _FAILURE).unlink(missing_ok=True)

    def write_failure(self, error: Exception) -> None:
        cause = self.readable(error) if isinstance(error, TroupeError) else repr(error)
        failure = {"format": FORMAT_VERSION, "error": cause}
        write_atomically(self.handle / _FAILURE, json.dumps(failure, indent=1) + "\n")

    def read_failure(self) -> str | None:
        """The error that ended the run. None if it has finished, is under way, or was stopped or killed."""
        path = self.path / _FAILURE
        try:
            failure = json.loads(path.read_bytes())
            check_format(failure["format"], path)
            return str(failure["error"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            return f"its cause is unknown, since {path} is damaged."

    def read_summary(self) -> Result | None:
        if not self.summary_file.is_file():
            return None
        return Result(self.path, **json.loads(self.summary_file.read_bytes()))

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        write_atomically(self.handle / _MANIFEST, json.dumps(manifest, indent=1))

    def _refuse_if_used(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or {each.name for each in self.path.iterdir()} - {_LOCK}):
            resumable = f", or go on with `{self.resume_command}`" if self.config_file.exists() else ""
            raise TroupeError(f"{self.path} already exists, and is never overwritten. Choose another --out{resumable}.")


def remove_events(folder: Path) -> None:
    """Those that Troupe wrote for TensorBoard. A user's own may lie beside them."""
    for path in (folder / TENSORBOARD).glob(OWN_EVENTS):
        path.unlink()


def saved_in(checkpoints: Path) -> list[Path]:
    """Oldest first."""
    entries = checkpoints.iterdir() if checkpoints.is_dir() else ()
    return sorted((path for path in entries if re.fullmatch(NUMBER, path.name)), key=lambda path: int(path.name))
