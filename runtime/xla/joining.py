"""Joins learner processes through `jax.distributed`, and divides a host's GPUs among them."""

import functools
import importlib.util
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import TroupeError
from .compiling import YNNPACK
from .private import cpu_client_listening_at, jax_has_started
from .process import prepare_jax
from .threads import usable_cores

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # containers share this with their host, unlike the host name
_SECONDS_FOR_A_HEARTBEAT = 10**7  # JAX would abort a process before it could save, so Troupe keeps its own watch


def join_processes(
    coordinator: str, own_host: str, count: int, index: int, devices: int, own_accelerators: Sequence[int] | None
) -> None:
    """Joins a process of Troupe's own to the other learners. It must then end with `os._exit`."""
    import jax
    import jax.extend

    if jax_has_started():
        raise TroupeError("several learners must join before JAX computes, but importing your code has made it do so.")
    os.environ.setdefault("PJRT_NPROC", str(max(4 * devices, usable_cores())))  # with fewer, the all-reduce hangs
    if jax.__version_info__ < (0, 11):  # its convolutions are slow, and a joint step takes no compiler options
        os.environ["XLA_FLAGS"] = f"--{YNNPACK}=individual_dot,reduce {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=own_accelerators,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_SECONDS_FOR_A_HEARTBEAT,
    )
    # By default Gloo listens at the host name's address, which the others may be unable to reach.
    cpu_client = functools.partial(cpu_client_listening_at, own_host)
    jax.extend.backend.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
    prepare_jax(devices)
    jax.devices()  # all wait for each other here


def view_of_gpus() -> dict[str, Any]:
    """Describes the GPUs that this process sees. Two processes get equal descriptions if they see the same GPUs.

    Ray hides GPUs with variables. Slurm and containers hide their files, and number the rest from 0.
    """
    files = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev/dri").glob("renderD*")]
    return {
        "host": _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname(),
        "variables": {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")},
        "files": sorted(path.name for path in files if os.access(path, os.R_OK | os.W_OK)),
    }


def own_gpus(views: Sequence[dict[str, Any]], index: int, devices: int) -> list[int] | None:
    """Returns the GPUs of learner `index`, given every learner's view, or None if no other learner sees them."""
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
    """Counts the NVIDIA GPUs in a view, if JAX would use them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("jax_plugins"):
        return 0
    if (visible := view["variables"].get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(re.match(r"\d|GPU-|MIG-", name.strip())) for name in visible.split(","))
    return sum(name.startswith("nvidia") for name in view["files"])
