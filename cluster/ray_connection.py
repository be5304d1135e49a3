"""Joins a Ray cluster or starts a private one, and leaves this process's settings as they were.

This is the one file that uses Ray's private options and variables.
"""

import contextlib
import functools
import json
import logging
import math
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ..runtime.errors import TroupeError, import_extra
from ..runtime.files import cache_folder, write_atomically
from ..runtime.processes import environment_variables, same_imports
from .shipping import copy_users_source

_OBJECT_STORE_BYTES = 100_000_000  # data travels through Reverb, so Ray's own store stays nearly empty
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set by `ray job submit`
_IS_PRIVATE = "TROUPE_IN_PRIVATE_RAY"
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def connect(address: str | None, cpus: float) -> tuple[Any, bool]:
    """Returns the `ray` module, and whether this call connected it. Without an address, starts a private Ray."""
    defaults = {"RAY_USAGE_STATS_ENABLED": "0"}
    defaults["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or, under `uv run`, Ray uploads the whole current folder
    if address is None:
        defaults["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps a private cluster on loopback
    with environment_variables(defaults | dict(os.environ)), _keeping_sigterm_handler():
        ray = import_extra("ray", "ray", "--launcher ray")
        if ray.is_initialized():
            return ray, False
        try:
            _join(ray, address) if address else _start_private(ray, cpus)
        except ConnectionError as error:
            raise TroupeError(f"cannot reach Ray at {address or 'this machine'}: {error}") from None
        except (ValueError, ray.exceptions.RayError) as error:
            raise TroupeError(f"Ray at {address or 'this machine'} refused the run: {error}") from None
    return ray, True


def preferring_this_node(ray: Any) -> dict[str, Any]:
    """Returns the options that place a Ray actor on this process's node, if there is room. A ray:// client has none."""
    if ray.util.client.ray.is_connected():
        return {}
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    return {"scheduling_strategy": strategy(ray.get_runtime_context().get_node_id(), soft=True)}


def _join(ray: Any, address: str) -> None:
    if _IS_PRIVATE in os.environ:  # a learner, in the Ray that its supervisor has started
        ray.init(address, runtime_env=_on_this_host(), **_QUIET)
        return
    job = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}
    # Ray refuses `py_modules` from both the job and its driver, unless told that the driver's replace the job's.
    with tempfile.TemporaryDirectory() as folder, environment_variables({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
        modules = [*(job.get("py_modules") or ()), *copy_users_source(Path(folder))]
        ray.init(address, runtime_env={"py_modules": modules} if modules else {}, **_QUIET)  # it fails on an empty list


def _start_private(ray: Any, cpus: float) -> None:
    runtime_env = _on_this_host()
    # A surrounding job's packages lie in its own cluster, where a private one cannot fetch them.
    with environment_variables(_without_cloud_lookup() | {_JOB_CONFIG: None}):
        context = ray.init(
            "local",
            num_cpus=max(os.cpu_count() or 1, math.ceil(cpus)),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            runtime_env=runtime_env,
            **_QUIET,
        )
    Path(context.address_info["session_dir"]).chmod(0o700)  # its logs and sockets, under /tmp


def _on_this_host() -> dict[str, Any]:
    """A private Ray's workers import the user's code where it lies, so nothing is uploaded. They get the true home."""
    return {"env_vars": {**same_imports(), "HOME": str(Path.home()), _IS_PRIVATE: "1"}}


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs its own handler, which exits without saving."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _without_cloud_lookup() -> dict[str, str | None]:
    """Returns the variables with which Ray starts under another home folder.

    Even with usage statistics off, Ray asks the metadata addresses of three clouds which one it is in,
    unless it finds a cluster config in the home folder.
    """
    stand_in = cache_folder() / "ray-home"
    stand_in.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(stand_in / "lock", timeout=60):  # The runs of a sweep start at the same time.
        write_atomically(stand_in / "ray_bootstrap_config.yaml", "max_workers: 0\n")
    variables: dict[str, str | None] = {"HOME": str(stand_in), "PYTHONUSERBASE": site.getuserbase()}
    if not {"RAY_AUTH_TOKEN_PATH", "RAY_AUTH_TOKEN"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = _token()  # or Ray would keep one where the workers do not look
    return variables


@functools.cache
def _token() -> str:
    """A process has one token, since Ray remembers the first that it sees."""
    return secrets.token_hex(32)
