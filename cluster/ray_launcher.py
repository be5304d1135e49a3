"""Start actors and the evaluator as Ray actors. Ray places and restarts them."""

import contextlib
import logging
import math
import os
import secrets
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..configs.run import RunConfig
from ..runtime.cache import cache_folder
from ..runtime.errors import TroupeError
from ..runtime.extras import import_extra
from ..runtime.files import write_atomically
from ..runtime.processes import end_child, start_reaper
from ..runtime.xla import ROLE_ENVIRONMENT
from . import roles
from .control import EVALUATOR

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 100_000_000  # data travels through Reverb, so Ray's own store stays nearly empty


class _Role:
    def play(self, address: str, slot: str) -> None:
        roles.play_supervised(address, slot)


class RayLauncher:
    def __init__(self, address: str, slots: Sequence[str], run: RunConfig, processes: Callable[[str], int]) -> None:
        """`processes(slot)` counts the processes that have reported for a slot."""
        self._processes, self._run = processes, run
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if run.ray_address is None:
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps a private cluster on loopback
        self._ray = ray = import_extra("ray", "ray", "--launcher ray")
        needs = {
            slot: {"CPU": 1.0} | run.ray_resources.get("evaluator" if slot == EVALUATOR else "actor", {})
            for slot in slots
        }
        total = {name: sum(each.get(name, 0) for each in needs.values()) for each in needs.values() for name in each}
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect(ray, run, total["CPU"])
        # Some processes of a private Ray would outlive a killed launcher by a minute.
        self._reaper = start_reaper() if self._owns_connection and run.ray_address is None else None
        try:
            for name, amount in total.items():
                if run.ray_address is None and amount > (offered := ray.cluster_resources().get(name, 0)):
                    raise TroupeError(
                        f"the roles need {amount:g} {name} in all, but Ray has {offered:g}. See ray_resources."
                    )
            address = _reachable_address(ray, address, run)
        except TroupeError:
            self._disconnect()
            raise
        self._actors, self._calls = {}, {}
        for slot, resources in needs.items():
            self._actors[slot] = (
                ray.remote(_Role)
                .options(
                    num_cpus=resources.pop("CPU"),
                    num_gpus=resources.pop("GPU", 0),
                    memory=resources.pop("memory", None),
                    resources=resources,
                    max_restarts=-1,  # the supervisor counts them
                    max_task_retries=-1,
                    runtime_env={"env_vars": ROLE_ENVIRONMENT},
                )
                .remote()
            )
            self._calls[slot] = self._actors[slot].play.remote(address, slot)
        self._restarts = dict.fromkeys(slots, 0)

    def failures(self) -> list[tuple[str, str, bool]]:
        """Ray restarts a worker and repeats its call without a word; a slot's new process is the sign of it."""
        found = []
        for slot, call in list(self._calls.items()):
            restarts = max(self._processes(slot) - 1, 0)
            found += [(slot, "lost its Ray worker", True)] * (restarts - self._restarts[slot])
            self._restarts[slot] = restarts
            if self._ray.wait([call], timeout=0)[0]:
                found.append((slot, self._describe_end(self._calls.pop(slot)), False))
        return found

    def _describe_end(self, call: Any) -> str:
        try:
            self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return f"lost its Ray worker ({error})"
        return "ended early"

    def kill(self, slot: str) -> None:
        self._ray.kill(self._actors[slot], no_restart=False)

    def close(self) -> None:
        try:
            # They have heard that the run is over, and close their environments. One not yet heard from has none.
            calls = [call for slot, call in self._calls.items() if self._processes(slot)]
            if calls:
                self._ray.wait(calls, num_returns=len(calls), timeout=self._run.env_timeout)
        finally:
            for actor in self._actors.values():
                self._ray.kill(actor)
            self._disconnect()

    def _disconnect(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()
        if self._reaper:
            end_child(self._reaper)


def _connect(ray: Any, run: RunConfig, cpus: float) -> None:
    shared = {"py_modules": _users_modules()}
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if run.ray_address:
            ray.init(run.ray_address, runtime_env=shared, **quiet)
            return
        with _without_cloud_lookup() as home:
            ray.init(
                "local",
                num_cpus=max(os.cpu_count() or 1, math.ceil(cpus)),
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _node_ip_address=_LOOPBACK,
                runtime_env=shared | {"env_vars": {"HOME": home}},
                **quiet,
            )
    except (ConnectionError, ValueError) as error:
        raise TroupeError(f"cannot reach Ray at {run.ray_address or 'this machine'}: {error}") from None


@contextlib.contextmanager
def _without_cloud_lookup() -> Iterator[str]:
    """Yield the real home folder, while Ray starts under another.

    Even with usage statistics off, Ray asks the metadata addresses of three clouds which one it is in,
    unless it finds a cluster config in the home folder.
    """
    home, stand_in = str(Path.home()), cache_folder() / "ray-home"
    stand_in.mkdir(parents=True, exist_ok=True)
    write_atomically(stand_in / "ray_bootstrap_config.yaml", "max_workers: 0\n")
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # or Ray would keep its token where the workers do not look
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(stand_in)
    try:
        yield home
    finally:
        os.environ["HOME"] = home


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


def _reachable_address(ray: Any, address: str, run: RunConfig) -> str:
    """The server's address as seen from any node."""
    nodes = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if run.server_address or (len(nodes) == 1 and not run.open_server):
        return address
    if not run.open_server:
        raise TroupeError(
            f"this Ray cluster has {len(nodes)} hosts, which must reach the Reverb server. Add --open-server."
        )
    return address.replace(_LOOPBACK, ray.util.get_node_ip_address())
