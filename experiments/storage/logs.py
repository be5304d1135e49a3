"""Where rows of metrics go: `metrics.jsonl`, and any of TensorBoard, Weights & Biases and users' loggers."""

import contextlib
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ...configs.yaml_text import plain, read_mapping
from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from ...runtime.references import resolve
from .run_folder import RunFolder

Row = Mapping[str, float]


class Logger(Protocol):
    """Made by calling its class, or any function, with the run folder's path. `close()` is optional."""

    def write(self, row: Row) -> None:
        """`row["steps"]` rises from row to row; other keys come and go."""


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a `metrics.jsonl`, without a last one that is still being written."""
    with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


class _TensorBoard:
    """Rewritten from `metrics.jsonl` at each start, so that a resumed run shows each step once."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        events = folder.absolute() / "tensorboard"
        shutil.rmtree(events, ignore_errors=True)
        events.mkdir()
        self._event, self._file = (Event, RecordWriter(str(events / f"events.out.tfevents.{int(time.time())}.troupe")))
        self._file.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for row in read_rows(RunFolder(folder).metrics_file):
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
        wandb, run = import_extra("wandb", "wandb", "the wandb logger"), RunFolder(folder)
        os.environ.setdefault("WANDB_SILENT", "true")
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "troupe"),
                name=folder.absolute().name,
                id=run.manifest()["id"],
                resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
                dir=folder,
                config=plain(read_mapping(run.config_file)),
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
        self._closing = contextlib.ExitStack()
        self._file = self._closing.enter_context(folder.metrics_file.open("a+b"))
        self._file.truncate(_bytes_until(self._file, keep_until))
        self._loggers = []
        for factory in factories:
            self._loggers.append(logger := factory(folder.path))
            self._closing.callback(getattr(logger, "close", lambda: None))
            if not hasattr(logger, "write"):
                raise TroupeError(f"logger {type(logger).__name__} needs a method write(row).")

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


def _find(name: str) -> Any:
    if ":" not in name and name not in _BUILT_IN:
        raise TroupeError(f"there is no logger '{name}'.{suggestion(name, [*_BUILT_IN, 'MODULE:NAME'])}")
    return _BUILT_IN.get(name) or resolve(name)


def _bytes_until(file: Any, steps: int) -> int:
    file.seek(0)
    size = 0
    for line in file:
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n") and json.loads(line)["steps"] <= steps:
                size = file.tell()
    return size
