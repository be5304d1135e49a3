"""Where rows of metrics go: `metrics.jsonl`, and any of TensorBoard, Weights & Biases and users' loggers."""

import contextlib
import io
import itertools
import json
import math
import os
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ...configs.yaml_text import plain, read_mapping
from ...runtime.environment_variables import environment_variables
from ...runtime.errors import TroupeError, suggestion, warn
from ...runtime.extras import import_extra
from ...runtime.references import resolve
from ...runtime.users_code import blaming
from .run_folder import METRICS, OWN_EVENTS, TENSORBOARD, RunFolder, remove_events

Row = Mapping[str, float]
Line = tuple[bytes, dict[str, Any] | None]  # of `metrics.jsonl`, with its row if it holds one
_BLOCK_BYTES, _CHECKSUM_BYTES = 2**14, 4


class Logger(Protocol):
    """Made by calling its class, or any function, with the run folder's path. `close()` is optional."""

    def write(self, row: Row) -> None:
        """`row["steps"]` rises from row to row; other keys come and go."""


def read_rows(path: Path, after: float = -1) -> Iterator[dict[str, Any]]:
    """The rows of a `metrics.jsonl` after a step, without a last one that is still being written.

    Earlier rows are not read. Damage gets a warning.
    """
    _, lines = _read_tail(path, after)
    _warn_of_damage(path, lines)
    return (row for _, row in lines if row and row["steps"] > after)


def last_row(path: Path) -> dict[str, Any] | None:
    return next((row for _, row in _read_tail(path, math.inf)[1] if row), None)


def _read_tail(path: Path, steps: float) -> tuple[int, list[Line]]:
    """The lines from the last row that is not beyond `steps`, or else all lines, and the byte at which they start."""
    start, lines = path.stat().st_size if path.exists() else 0, list[Line]()
    for text in _lines_backwards(path, start):
        start, row = start - len(text), _parse(text)
        if row or text.endswith(b"\n"):  # any other line is still being written
            lines.append((text, row))
        if row and row["steps"] <= steps:
            break
    return start, lines[::-1]


def _lines_backwards(path: Path, end: int) -> Iterator[bytes]:
    """The lines before the byte `end`, last first."""
    unfinished: list[bytes] = []  # the end of a line that starts in an earlier block
    while end:
        with path.open("rb") as file:
            start = file.seek(max(end - _BLOCK_BYTES, 0))
            lines = io.BytesIO(b"".join([file.read(end - start), *unfinished])).readlines()
        end, unfinished = start, lines[:1]
        yield from reversed(lines[1:])
    yield from unfinished


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    has_steps = isinstance(row, dict) and row.get("steps") is not None
    return row if has_steps and all(isinstance(value, int | float | None) for value in row.values()) else None


def _warn_of_damage(path: Path, lines: Sequence[Line]) -> None:
    if any(not row and text.strip() for text, row in lines):
        numbered = enumerate(_read_tail(path, -math.inf)[1], start=1)
        damaged = [number for number, (text, row) in numbered if not row and text.strip()]
        others = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warn(f"{path}: left out line {min(damaged, default=1)}{others}, damaged or no row of numbers.")


class _TensorBoard:
    """One file with an event for each row of `metrics.jsonl`.

    A start appends to the file if it ends with the last row. Otherwise the file is written anew from the rows, so that
    a resumed run shows each step once. For the same reason, it is never synced to the disk.
    """

    def __init__(self, folder: RunFolder) -> None:
        with environment_variables({}):  # importing it sets one
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import masked_crc32c

        self._event, self._checksum = Event, masked_crc32c
        (events := folder.handle.absolute() / TENSORBOARD).mkdir(exist_ok=True)
        earlier, last = list(events.glob(OWN_EVENTS)), last_row(folder.metrics_file)
        if len(earlier) == 1 and last and self._ends_with(earlier[0], last):
            self._file = earlier[0].open("ab")
            return
        remove_events(folder.handle)
        self._file = (events / OWN_EVENTS.replace("*", str(int(time.time())))).open("wb")
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for _, row in _read_tail(folder.metrics_file, -1)[1]:
            if row:
                self._append(self._as_event(row))

    def write(self, row: Row) -> None:
        self._append(self._as_event(row))
        self._file.flush()

    def finish(self, error: BaseException | None) -> None:
        self._file.close()

    def _as_event(self, row: Row) -> Any:
        values = [
            {"tag": name, "simple_value": value if value is not None and math.isfinite(value) else math.nan}
            for name, value in row.items()
        ]
        return self._event(wall_time=time.time(), step=int(row["steps"]), summary={"value": values})

    def _append(self, event: Any) -> None:
        """Write a TFRecord: the event's length and then its bytes, each followed by a checksum."""
        data = event.SerializeToString()
        for part in (struct.pack("<Q", len(data)), data):
            self._file.write(part + struct.pack("<I", self._checksum(part)))

    def _ends_with(self, path: Path, row: Row) -> bool:
        event = self._as_event(row)
        event.ClearField("wall_time")  # which comes first, and is the only field that the row does not decide
        expected = event.SerializeToString()
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - len(expected) - _CHECKSUM_BYTES, 0))
            return file.read()[:-_CHECKSUM_BYTES] == expected


class _WeightsAndBiases:
    """Set up by its own variables: WANDB_PROJECT, WANDB_MODE and so on.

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
            first_missing = self._run.step
            for _, row in _read_tail(folder.metrics_file, first_missing)[1]:
                if row and row["steps"] >= first_missing:
                    self.write(row)

    def write(self, row: Row) -> None:
        self._run.log(dict(row), step=int(row["steps"]), commit=True)

    def finish(self, error: BaseException | None) -> None:
        """With the codes that wandb itself gives to a program that fails, and to one that is stopped."""
        self._run.finish(exit_code=0 if error is None else 255 if isinstance(error, KeyboardInterrupt) else 1)


_BUILT_IN: dict[str, type[_TensorBoard | _WeightsAndBiases]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Logs:
    """A context manager, so that loggers learn how the run ended."""

    def __init__(self, folder: RunFolder, names: Sequence[str], keep_until: int) -> None:
        """Rows after step `keep_until` go: the run is about to take those steps again."""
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


def drop_rows_after(folder: RunFolder, steps: int) -> None:
    """Damaged lines before that point stay, for a person to mend."""
    start, lines = _read_tail(folder.handle / METRICS, steps)
    kept = list(itertools.takewhile(lambda pair: not pair[1] or pair[1]["steps"] <= steps, lines))
    _warn_of_damage(folder.metrics_file, kept)
    if len(kept) < len(lines):
        folder.record_rewind()
    with (folder.handle / METRICS).open("ab") as file:
        file.truncate(start + sum(len(line) for line, _ in kept))
        if kept and not kept[-1][0].endswith(b"\n"):
            file.write(b"\n")
