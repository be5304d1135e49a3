"""Reads and writes rows of metrics: `metrics.jsonl`, and any of TensorBoard, Weights & Biases and users' loggers."""

import contextlib
import io
import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from ...configs.yaml_text import plain, read_mapping
from ...runtime.errors import TroupeError, import_extra, suggestion, warn
from ...runtime.imports import deferring
from ...runtime.processes import environment_variables
from ...runtime.references import resolve
from ...runtime.users_code import blaming
from .run_folder import METRICS, OWN_EVENTS, TENSORBOARD, RunFolder

Row = Mapping[str, float]
_CHECKSUM_BYTES = 4


class Logger(Protocol):
    """A run makes its logger by calling the class, or any function, with the folder's path. `close()` is optional."""

    def write(self, row: Row) -> None:
        """`row["steps"]` rises from row to row; other keys come and go."""


def read_rows(path: Path, after: float = -1) -> Iterator[dict[str, Any]]:
    """Return the rows of a `metrics.jsonl` that follow a step. Damaged lines among them get a warning."""
    return iter(_split_at(path, after)[1])


def last_row(path: Path) -> dict[str, Any] | None:
    return next(filter(None, map(_parse, reversed(_split_at(path, math.inf)[0]))), None)


def drop_rows_after(folder: RunFolder, steps: int) -> None:
    """Cut `metrics.jsonl` off at the first row after this step. Damaged lines before it stay, for a person to mend."""
    kept, dropped = _split_at(folder.check() / METRICS, steps)
    if dropped:
        folder.record_rewind()
    with (folder.handle / METRICS).open("ab") as file:
        file.truncate(sum(map(len, kept)))
        if kept and not kept[-1].endswith(b"\n"):
            file.write(b"\n")


def _split_at(path: Path, steps: float) -> tuple[list[bytes], list[dict[str, Any]]]:
    """Return the lines before the first row after this step, which are not parsed, and the rows from there on."""
    lines = io.BytesIO(path.read_bytes()).readlines() if path.exists() else []
    if lines and not lines[-1].endswith(b"\n") and not _parse(lines[-1]):
        lines.pop()  # it is still being written
    first, rows, damaged = len(lines), [], []
    for index in reversed(range(len(lines))):
        if (row := _parse(lines[index])) and row["steps"] <= steps:
            break
        if row:
            first = index
            rows.append(row)
        elif lines[index].strip():
            damaged.append(index + 1)
    if damaged:
        others = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warn(f"{path}: left out line {min(damaged)}{others}, damaged or no row of numbers.")
    return lines[:first], rows[::-1]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    has_steps = isinstance(row, dict) and row.get("steps") is not None
    return row if has_steps and all(isinstance(value, int | float | None) for value in row.values()) else None


class _TensorBoard:
    """Keeps one file with an event for each row of `metrics.jsonl`.

    A start appends to the file if it ends with the last row. Otherwise the file is written anew from the rows, so that
    a resumed run shows each step once.
    """

    def __init__(self, folder: RunFolder) -> None:
        # Importing tensorboardX sets a variable, and loads a client for Google's storage wherever that is installed.
        with environment_variables({}), deferring("google.cloud.storage"):
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import RecordWriter, register_writer_factory

        # Left to itself, the writer would empty the file, and wait for the disk at every flush.
        register_writer_factory("troupe", SimpleNamespace(open=lambda name: io.FileIO(name.partition(":")[2], "a")))
        self._event = Event
        (events := folder.handle.absolute() / TENSORBOARD).mkdir(exist_ok=True)
        earlier, last = list(events.glob(OWN_EVENTS)), last_row(folder.metrics_file)
        if len(earlier) == 1 and last and self._ends_with(earlier[0], last):
            self._writer = RecordWriter(f"troupe:{earlier[0]}")
            return
        for path in earlier:
            path.unlink()
        self._writer = RecordWriter(f"troupe:{events / OWN_EVENTS.replace('*', str(int(time.time())))}")
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for row in read_rows(folder.metrics_file):
            self.write(row)

    def write(self, row: Row) -> None:
        self._writer.write(self._serialize(row, time.time()))

    def finish(self, error: BaseException | None) -> None:
        self._writer.close()

    def _serialize(self, row: Row, wall_time: float | None) -> bytes:
        values = [
            {"tag": name, "simple_value": value if value is not None and math.isfinite(value) else math.nan}
            for name, value in row.items()
        ]
        return self._event(wall_time=wall_time, step=int(row["steps"]), summary={"value": values}).SerializeToString()

    def _ends_with(self, path: Path, row: Row) -> bool:
        """Return whether the file's last event is this row. The event's time comes first, and is not compared."""
        return path.read_bytes()[:-_CHECKSUM_BYTES].endswith(self._serialize(row, None))


class _WeightsAndBiases:
    """Logs to Weights & Biases, which reads its own variables, such as WANDB_PROJECT and WANDB_MODE.

    It cannot take rows back. So once a resume has dropped some, a new run there begins with the rows that are left.
    """

    def __init__(self, folder: RunFolder) -> None:
        manifest = folder.manifest()
        run_id = f"{manifest['id']}-{rewinds}" if (rewinds := manifest.get("rewinds")) else manifest["id"]
        # The folder's name does not tell the id, since wandb adds "-1" to it for a second start within one second.
        is_new = not any((folder.handle / "wandb").glob(f"*run-*/run-{run_id}.wandb"))
        with environment_variables({}):  # wandb sets some of its own
            wandb = import_extra("wandb", "wandb", "the wandb logger")
            try:
                self._run = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "troupe"),
                    name=folder.path.absolute().name,
                    id=run_id,
                    resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
                    reinit="create_new",  # beside any run that the caller has open
                    dir=folder.handle.absolute(),
                    config=plain(read_mapping(folder.config_file)),
                    settings=None if "WANDB_SILENT" in os.environ else wandb.Settings(silent=True),
                )
            except wandb.Error as error:
                raise TroupeError(f"wandb could not start: {error} Log in, or set WANDB_MODE=offline.") from None
        if is_new or self._run.resumed:
            for row in read_rows(folder.metrics_file, self._run.step - 1):
                self.write(row)

    def write(self, row: Row) -> None:
        self._run.log(dict(row), step=int(row["steps"]), commit=True)

    def finish(self, error: BaseException | None) -> None:
        """End the run with the code that wandb itself gives to a program that fails, or to one that is stopped."""
        self._run.finish(exit_code=0 if error is None else 255 if isinstance(error, KeyboardInterrupt) else 1)


_BUILT_IN: dict[str, type[_TensorBoard | _WeightsAndBiases]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Logs:
    """Writes each row to `metrics.jsonl` and to the loggers. It is a context manager, so they learn how a run ends."""

    def __init__(self, folder: RunFolder, names: Sequence[str], keep_until: int) -> None:
        """Drop the rows after step `keep_until`, since the run is about to take those steps again."""
        self._folder = folder
        drop_rows_after(folder, keep_until)
        with contextlib.ExitStack() as closing:
            self._file = closing.enter_context((folder.handle / METRICS).open("ab"))
            self._loggers = [_open(name, folder, closing) for name in names if name != "none"]
            self._closing = closing.pop_all()

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, *raised: Any) -> None:
        self._closing.__exit__(*raised)

    def write(self, row: Row) -> None:
        self._folder.check()
        strict = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(strict).encode() + b"\n")
        self._file.flush()
        for logger in self._loggers:
            logger.write(dict(row))

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def check_loggers(names: Sequence[str]) -> None:
    for name in names:
        if ":" in name:
            resolve(name)
        elif name not in (*_BUILT_IN, "none"):
            raise TroupeError(f"there is no logger '{name}'.{suggestion(name, [*_BUILT_IN, 'MODULE:NAME'])}")


def _open(name: str, folder: RunFolder, closing: contextlib.ExitStack) -> Logger:
    if name in _BUILT_IN:
        built_in = _BUILT_IN[name](folder)
        closing.push(lambda kind, error, traceback: built_in.finish(error))
        return built_in
    with blaming(make := resolve(name), f"logger {name} must be made as NAME(folder)"):
        logger = make(folder.path)
    closing.callback(getattr(logger, "close", lambda: None))
    if not hasattr(logger, "write"):
        raise TroupeError(f"logger {type(logger).__name__} needs a method write(row).")
    return logger
