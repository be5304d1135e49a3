"""Where rows of metrics go: `metrics.jsonl`, and any of TensorBoard, Weights & Biases and users' loggers."""

import contextlib
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ...configs.yaml_text import plain, read_mapping
from ...runtime.environment_variables import environment_variables
from ...runtime.errors import TroupeError, suggestion, warn
from ...runtime.extras import import_extra
from ...runtime.references import resolve
from .run_folder import RunFolder

Row = Mapping[str, float]


class Logger(Protocol):
    """Made by calling its class, or any function, with the run folder's path. `close()` is optional."""

    def write(self, row: Row) -> None:
        """`row["steps"]` rises from row to row; other keys come and go."""


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a `metrics.jsonl`, without a last one that is still being written. Damage gets a warning."""
    lines = _read_lines(path)
    _warn_of_damage(path, lines)
    return (row for _, row in lines if row)


def _read_lines(path: Path) -> list[tuple[bytes, dict[str, Any] | None]]:
    """Each line, and its row if it holds one."""
    lines = [(line, _parse(line)) for line in path.read_bytes().splitlines(keepends=True)] if path.exists() else []
    is_torn = bool(lines) and not lines[-1][1] and not lines[-1][0].endswith(b"\n")
    return lines[:-1] if is_torn else lines


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    has_steps = isinstance(row, dict) and row.get("steps") is not None
    return row if has_steps and all(isinstance(value, int | float | None) for value in row.values()) else None


def _warn_of_damage(path: Path, lines: Sequence[tuple[bytes, dict[str, Any] | None]]) -> None:
    if damaged := [number for number, (line, row) in enumerate(lines, start=1) if not row and line.strip()]:
        others = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warn(f"{path}: left out line {damaged[0]}{others}, damaged or no row of numbers.")


class _TensorBoard:
    """Rewritten from `metrics.jsonl` at each start, so that a resumed run shows each step once."""

    def __init__(self, folder: Path) -> None:
        with environment_variables({}):  # importing it sets one
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import RecordWriter

        events = folder.absolute() / "tensorboard"
        shutil.rmtree(events, ignore_errors=True)
        events.mkdir()
        self._event, self._file = (Event, RecordWriter(str(events / f"events.out.tfevents.{int(time.time())}.troupe")))
        self._file.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for _, row in _read_lines(RunFolder(folder).metrics_file):
            if row:
                self.write(row)

    def write(self, row: Row) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if value is not None]
        event = self._event(wall_time=time.time(), step=int(row["steps"]), summary={"value": values})
        self._file.write(event.SerializeToString())
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class _WeightsAndBiases:
    """Set up by its own variables: WANDB_PROJECT, WANDB_MODE and so on."""

    def __init__(self, folder: Path) -> None:
        run = RunFolder(folder)
        with environment_variables({}):  # wandb sets some of its own
            wandb = import_extra("wandb", "wandb", "the wandb logger")
            try:
                self._run = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "troupe"),
                    name=folder.absolute().name,
                    id=run.manifest()["id"],
                    resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
                    reinit="create_new",  # beside any run that the caller has open
                    dir=folder.absolute(),
                    config=plain(read_mapping(run.config_file)),
                    settings=None if "WANDB_SILENT" in os.environ else wandb.Settings(silent=True),
                )
            except wandb.Error as error:
                raise TroupeError(f"wandb could not start: {error} Log in, or set WANDB_MODE=offline.") from None

    def write(self, row: Row) -> None:
        self._run.log(dict(row), step=int(row["steps"]))

    def close(self) -> None:
        self._run.finish()


_BUILT_IN = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Logs:
    def __init__(self, folder: RunFolder, names: Sequence[str], keep_until: int) -> None:
        """Rows after step `keep_until` go: the run is about to take those steps again."""
        factories = [_find(name) for name in names if name != "none"]
        _drop_rows_after(folder.metrics_file, keep_until)
        with contextlib.ExitStack() as closing:
            self._file = closing.enter_context(folder.metrics_file.open("ab"))
            self._loggers = []
            for factory in factories:
                self._loggers.append(logger := factory(folder.path))
                closing.callback(getattr(logger, "close", lambda: None))
                if not hasattr(logger, "write"):
                    raise TroupeError(f"logger {type(logger).__name__} needs a method write(row).")
            self._closing = closing.pop_all()

    def write(self, row: Row) -> None:
        strict = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(strict).encode() + b"\n")
        self._file.flush()
        for logger in self._loggers:
            logger.write(dict(row))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._closing.close()


def check_loggers(names: Sequence[str]) -> None:
    for name in set(names) - {"none"}:
        _find(name)


def _find(name: str) -> Any:
    if ":" not in name and name not in _BUILT_IN:
        raise TroupeError(f"there is no logger '{name}'.{suggestion(name, [*_BUILT_IN, 'MODULE:NAME'])}")
    return _BUILT_IN.get(name) or resolve(name)


def _drop_rows_after(path: Path, steps: int) -> None:
    """Damaged lines before that point stay, for a person to mend."""
    kept = list(itertools.takewhile(lambda pair: not pair[1] or pair[1]["steps"] <= steps, _read_lines(path)))
    _warn_of_damage(path, kept)
    with path.open("ab") as file:
        file.truncate(sum(len(line) for line, _ in kept))
        if kept and not kept[-1][0].endswith(b"\n"):
            file.write(b"\n")
