"""How processes share a host's GPUs. Importing this does not load JAX."""

import importlib.util
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import TroupeError

_MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_FRACTION")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # which, unlike the host name, containers share with their host


def memory_on_demand() -> dict[str, str]:
    """The variables with which JAX takes memory as it needs it, and not 75% at once. Empty if the user has set any."""
    is_chosen = any(name.startswith(_MEMORY_VARIABLES) for name in os.environ)
    return {} if is_chosen else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def view_of_gpus() -> dict[str, Any]:
    """Equal in two processes if they see the same GPUs.

    Ray hides GPUs with variables. Slurm and containers hide their files, and number the rest from 0.
    """
    files = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev/dri").glob("renderD*")]
    return {
        "host": _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname(),
        "variables": {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")},
        "files": sorted(path.name for path in files if os.access(path, os.R_OK | os.W_OK)),
    }


def own_gpus(views: Sequence[dict[str, Any]], index: int, devices: int) -> list[int] | None:
    """The GPUs of learner `index`, given every learner's view. None if no other learner sees them."""
    sharers = [each for each, view in enumerate(views) if view == views[index]]
    if len(sharers) == 1:
        return None
    if 0 < (count := _count_usable(views[index])) < len(sharers) * devices:
        raise TroupeError(
            f"{len(sharers)} learners on {socket.gethostname()} need {len(sharers) * devices} GPUs, "
            f"and can see {count}. Start fewer there, or set JAX_PLATFORMS=cpu."
        )
    first = sharers.index(index) * devices
    return list(range(first, first + devices))


def _count_usable(view: dict[str, Any]) -> int:
    """NVIDIA's, if JAX would use them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("jax_plugins"):
        return 0
    if (visible := view["variables"].get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(re.match(r"\d|GPU-|MIG-", name.strip())) for name in visible.split(","))
    return sum(name.startswith("nvidia") for name in view["files"])
