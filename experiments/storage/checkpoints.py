"""Checkpoints: arrays in Orbax, the rest in JSON, and a checksum of every file. docs/runs.md has the layout."""

import json
import logging
import os
import shutil
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import SaveError, TroupeError
from .run_folder import FORMAT_VERSION, check_format

_INDEX, _PARTIAL = "checkpoint.json", ".partial"
_BYTES_PER_ARRAY_CHUNK = 2**26


class Checkpoint:
    """One whose files all match their checksums. Its parts are read on request."""

    def __init__(self, path: Path, parts: tuple[str, ...] | None = None) -> None:
        self.path = path
        index = json.loads((path / _INDEX).read_bytes())
        check_format(index["format"], path)
        for name, checksum in index["files"].items():
            if (parts is None or name.startswith(parts)) and _checksum(path / name) != checksum:
                raise ValueError(f"{name} has changed")

    def read(self, part: str) -> Any:
        arrays = {}
        if (self.path / part).exists():
            with _checkpointer() as checkpointer:
                arrays = checkpointer.restore((self.path / part).absolute())
        return _insert_arrays(json.loads((self.path / f"{part}.json").read_bytes()), arrays)


def newest_checkpoint(folder: Path, parts: tuple[str, ...] | None = None) -> Checkpoint | None:
    """The newest whose `parts` are whole, or None if there has never been one."""
    saved = _saved(folder)
    for path in reversed(saved):
        try:
            return Checkpoint(path, parts)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            instead = "Using the one before." if path != saved[0] else "There is none before it."
            print(f"warning: checkpoint {path} is damaged ({error}). {instead}", file=sys.stderr)
    if saved:
        raise TroupeError(f"every checkpoint in {folder} is damaged.")
    return None


def set_aside_newer(checkpoint: Checkpoint) -> None:
    """Keep damaged checkpoints from counting among the newest, once a run goes on from an older one."""
    for path in _saved(checkpoint.path.parent):
        if int(path.name) > int(checkpoint.path.name):
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))


def save_checkpoint(folder: Path, parts: Callable[[Path], dict[str, Any]], keep: int) -> None:
    """Write what `parts(partial_folder)` returns. The checkpoint appears whole or not at all."""
    partial, saved = folder / _PARTIAL, _saved(folder)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        for name, tree in parts(partial).items():
            arrays: dict[str, np.ndarray] = {}
            (partial / f"{name}.json").write_text(json.dumps(_extract_arrays(tree, arrays)))
            if arrays:
                _save_arrays(partial / name, arrays)
        files = [path for path in partial.rglob("*") if path.is_file()]
        checksums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
        (partial / _INDEX).write_text(json.dumps({"format": FORMAT_VERSION, "files": checksums}))
        for path in [*partial.rglob("*"), partial]:
            _sync(path)
        partial.rename(folder / f"{int(saved[-1].name) + 1 if saved else 1:06d}")
        _sync(folder)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        cause = "the disk is full" if "No space left" in str(error) else str(error)[:300]
        raise SaveError(f"could not write a checkpoint in {folder}: {cause}. Earlier ones are whole.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for path in _saved(folder)[:-keep]:
        shutil.rmtree(path.rename(partial))  # renamed first, so that a kill leaves no half checkpoint


def _saved(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("*") if path.name.isdigit()), key=lambda path: int(path.name))


def _checkpointer() -> Any:
    import orbax.checkpoint as orbax  # slow to load, and not needed before the first save

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    return orbax.Checkpointer(orbax.PyTreeCheckpointHandler())


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    import orbax.checkpoint as orbax

    chunked = dict.fromkeys(arrays, orbax.SaveArgs(chunk_byte_size=_BYTES_PER_ARRAY_CHUNK))
    with _checkpointer() as checkpointer:
        checkpointer.save(path.absolute(), args=orbax.args.PyTreeSave(arrays, save_args=chunked))


def _extract_arrays(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """`tree` as JSON, with its arrays moved into `arrays`."""
    if isinstance(tree, np.ndarray | np.generic):
        if not tree.size:  # Orbax cannot store these
            return {"empty": list(tree.shape), "dtype": tree.dtype.name}
        arrays[name := f"array{len(arrays)}"] = np.asarray(tree)
        return {"array": name}
    if isinstance(tree, dict):
        return {"dict": {key: _extract_arrays(value, arrays) for key, value in tree.items()}}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_extract_arrays(value, arrays) for value in tree]}
    return tree


def _insert_arrays(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case {"array": name}:
            return np.asarray(arrays[name])
        case {"empty": shape, "dtype": dtype}:
            return np.zeros(shape, dtype)
        case {"dict": entries}:
            return {key: _insert_arrays(value, arrays) for key, value in entries.items()}
        case {"list": values}:
            return [_insert_arrays(value, arrays) for value in values]
        case {"tuple": values}:
            return tuple(_insert_arrays(value, arrays) for value in values)
    return node


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
