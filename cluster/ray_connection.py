"""Join a Ray cluster or start a private one, and leave this process's settings as they were."""

import contextlib
import functools
import json
import logging
import math
import os
import secrets
import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runtime.cache import cache_folder
from ..runtime.environment_variables import environment_variables
from ..runtime.errors import TroupeError
from ..runtime.extras import import_extra
from ..runtime.files import write_atomically

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 100_000_000  # data travels through Reverb, so Ray's own store stays nearly empty
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set by `ray job submit`
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def connect(address: str | None, cpus: float) -> tuple[Any, bool]:
    """The `ray` module, and whether it was connected here and not by the caller. No address starts a private Ray."""
    defaults = {"RAY_USAGE_STATS_ENABLED": "0"}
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


def _join(ray: Any, address: str) -> None:
    job = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}
    runtime_env: dict[str, Any] = {"py_modules": [*job.get("py_modules", ()), *_users_modules()]}
    if address.startswith(f"{_LOOPBACK}:"):  # the overseer's private Ray, which started under another home
        runtime_env["env_vars"] = {"HOME": str(Path.home())}
    # Ray refuses `py_modules` from both the job and its driver, unless told that the driver's replace the job's.
    with environment_variables({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
        ray.init(address, runtime_env=runtime_env, **_QUIET)


def _start_private(ray: Any, cpus: float) -> None:
    runtime_env = {"py_modules": _users_modules(), "env_vars": {"HOME": str(Path.home())}}
    # A surrounding job's packages lie in its own cluster, where a private one cannot fetch them.
    with environment_variables(_without_cloud_lookup() | {_JOB_CONFIG: None}):
        ray.init(
            "local",
            num_cpus=max(os.cpu_count() or 1, math.ceil(cpus)),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address=_LOOPBACK,
            runtime_env=runtime_env,
            **_QUIET,
        )


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` puts in its own, which exits with nothing saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _without_cloud_lookup() -> dict[str, str | None]:
    """Variables with which Ray starts under another home folder.

    Even with usage statistics off, Ray asks the metadata addresses of three clouds which one it is in,
    unless it finds a cluster config in the home folder.
    """
    stand_in = cache_folder() / "ray-home"
    stand_in.mkdir(parents=True, exist_ok=True)
    write_atomically(stand_in / "ray_bootstrap_config.yaml", "max_workers: 0\n")
    variables: dict[str, str | None] = {"HOME": str(stand_in), "PYTHONUSERBASE": site.getuserbase()}
    if not {"RAY_AUTH_TOKEN_PATH", "RAY_AUTH_TOKEN"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = _token()  # or Ray would keep one where the workers do not look
    return variables


@functools.cache
def _token() -> str:
    """One for the process, since Ray remembers the first that it sees."""
    return secrets.token_hex(32)


def _users_modules() -> list[str]:
    """The files and packages that this process has imported from outside its installation."""
    paths = sysconfig.get_paths()
    installed = (paths["stdlib"], paths["platstdlib"], paths["purelib"], paths["platlib"])
    found = set()
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if (
            not isinstance(file, str)
            or not file.endswith(".py")
            or not os.path.isfile(file)
            or name.startswith("troupe.")
        ):
            continue
        if not file.startswith(installed) and "-packages" not in file:
            depth = name.count(".") + (Path(file).name == "__init__.py")
            found.add(str([Path(file), *Path(file).parents][depth].absolute()))
    return sorted(found)
