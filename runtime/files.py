"""Writes files so that they appear whole or not at all, and finds Troupe's cache folder."""

import os
from pathlib import Path

from .errors import TroupeError

PathLike = str | os.PathLike[str]


def write_atomically(path: Path, data: str | bytes, make_folder: bool = False) -> None:
    if make_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise TroupeError(f"{path} is a folder. Name a file.")
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    """Returns where Troupe keeps what it can rebuild: the Reverb server's environment and compiled programs."""
    if chosen := os.environ.get("TROUPE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "troupe"
