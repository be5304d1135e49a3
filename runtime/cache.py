"""Where Troupe keeps what it can rebuild: the Reverb server's environment and compiled programs."""

import contextlib
import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TROUPE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "troupe"


def trim(folder: Path, most_bytes: int) -> None:
    """Delete the files that were used longest ago, until the rest fit."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            status = entry.stat()
            files.append((max(status.st_atime, status.st_mtime), status.st_size, entry.name))
    for _, size, name in sorted(files, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            (folder / name).unlink(missing_ok=True)
