"""Where Troupe keeps what it can rebuild: the Reverb server's environment and compiled programs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TROUPE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "troupe"
