"""Writes and reads saved folders, which hold trees as JSON and `.npz`, and a checksum of each file. None is pickled."""

import contextlib
import errno
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DiskFullError, SaveError, TroupeError
from .files import PathLike, sync

# Format 3 added a device's steps to replay, and groups to the learner, which `Group.optional` supplies. Format 4 added
# keys to the spec, the actor and the counters. Each has a default for the checkpoints that lack it.
FORMAT_VERSION = 4
INDEX = "checkpoint.json"


class DamagedError(TroupeError):
    """A saved folder lacks a file, or holds one that has changed."""


class Archive:
    """An open saved folder. Opening it verifies the checksums of the files whose names start with `only`."""

    def __init__(self, path: PathLike, only: str = "") -> None:
        self.path = Path(path)
        if not self.path.exists() and _aside(self.path, "old").exists():  # a kill came between two renames
            self.path = _aside(self.path, "old")
        with self._reading():
            index = json.loads((self.path / INDEX).read_bytes())
            self.format: int = index["format"]
            if self.format > FORMAT_VERSION:
                raise TroupeError(
                    f"{path} has format {self.format}, from a newer Troupe; this one reads up to {FORMAT_VERSION}. "
                    "Upgrade Troupe."
                )
            for name, checksum in index["files"].items():
                if name.startswith(only) and _checksum(self.path / name) != checksum:
                    raise ValueError(f"{name} has changed")

    def read(self, name: str) -> Any:
        """Reads the tree that `write_tree` wrote under this name."""
        with self._reading(), np.load(self.path / f"{name}.npz", allow_pickle=False) as arrays:
            return self.read_around(name, arrays.__getitem__)

    def read_around(self, name: str, array: Callable[[str], np.ndarray]) -> Any:
        """Reads a tree whose arrays are stored elsewhere, and gets each by calling `array` with its name."""
        with self._reading():
            return _insert_arrays(json.loads((self.path / f"{name}.json").read_bytes()), array)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
            raise DamagedError(f"{self.path} is damaged ({error}).") from None


def open_saved(path: PathLike, part: str) -> Archive:
    """Opens what `part.save(path)` wrote, where `part` is "learner", "actor" or "table"."""
    if not Path(path).exists() and not _aside(Path(path), "old").exists():
        raise TroupeError(f"there is no saved {part} at {path}: it does not exist.")
    if Path(path).exists() and not Path(path, f"{part}.json").exists():
        inside = [found.parent for found in Path(path).glob(f"*/{part}.json")] if Path(path).is_dir() else []
        hint = f"Did you mean {inside[0]}?" if inside else f"Give the folder that was given to {part}.save."
        raise TroupeError(f"{path} holds no {part}. {hint}")
    return Archive(path)


@contextlib.contextmanager
def writing(path: PathLike, part: str) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the place of `path`, whole or not at all.

    It replaces only an earlier save of the same `part`, to which nothing has been added.
    """
    path = Path(os.path.abspath(path))
    if path.exists() and (foreign := _foreign_entry(path, part)):
        raise TroupeError(
            f"{foreign} is no part of a saved {part}, and is never overwritten. Save in a folder of its own."
        )
    partial, old = _aside(path, "partial"), _aside(path, "old")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        _seal(partial)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        sync(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"could not write {path}: the disk is full.") from None
        raise SaveError(f"could not write {path}: {error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_tree(folder: Path, name: str, tree: Any) -> None:
    """Writes a tree of dicts, lists, tuples, arrays and JSON's own values."""
    arrays: dict[str, Any] = {}
    (folder / f"{name}.json").write_text(json.dumps(_extract_arrays(tree, arrays)))
    np.savez(folder / f"{name}.npz", allow_pickle=False, **arrays)


def listed_files(folder: Path) -> set[Path]:
    """Returns a saved folder's index and the files that it lists, or none if the index cannot be read."""
    try:
        return {folder / name for name in (INDEX, *json.loads((folder / INDEX).read_bytes())["files"])}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _foreign_entry(path: Path, part: str) -> Path | None:
    if not path.is_dir():
        return path
    own = listed_files(path) if (path / f"{part}.json").is_file() else set()
    return next((each for each in sorted(path.rglob("*")) if not each.is_dir() and each not in own), None)


def _aside(path: Path, purpose: str) -> Path:
    return path.parent / f".{path.name}.{purpose}"


def _seal(folder: Path) -> None:
    """Writes the index and syncs the files. A saved folder inside is skipped, since it has its own index."""
    inner = [path.parent for path in folder.rglob(INDEX)]
    entries = [path for path in folder.rglob("*") if not any(map(path.is_relative_to, inner))]
    checksums = {path.relative_to(folder).as_posix(): _checksum(path) for path in entries if path.is_file()}
    (folder / INDEX).write_text(json.dumps({"format": FORMAT_VERSION, "files": checksums}))
    for path in [*entries, folder / INDEX, folder]:
        sync(path)


def _extract_arrays(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Converts `tree` for JSON, and moves its arrays into `arrays`."""
    if isinstance(tree, np.ndarray | np.generic):
        if not tree.size:
            return {"empty": list(tree.shape), "dtype": tree.dtype.name}
        arrays[name := f"array{len(arrays)}"] = np.asarray(tree)
        return {"array": name, "dtype": tree.dtype.name}  # a .npy file cannot name bfloat16
    if isinstance(tree, Mapping):
        return {"dict": {key: _extract_arrays(value, arrays) for key, value in tree.items()}}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_extract_arrays(value, arrays) for value in tree]}
    return tree


def _insert_arrays(node: Any, array: Callable[[str], np.ndarray]) -> Any:
    match node:
        case {"array": name, "dtype": dtype}:
            return array(name).view(dtype)
        case {"array": name}:
            return array(name)
        case {"empty": shape, "dtype": dtype}:
            return np.zeros(shape, dtype)
        case {"dict": entries}:
            return {key: _insert_arrays(value, array) for key, value in entries.items()}
        case {"list": values}:
            return [_insert_arrays(value, array) for value in values]
        case {"tuple": values}:
            return tuple(_insert_arrays(value, array) for value in values)
    return node


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
