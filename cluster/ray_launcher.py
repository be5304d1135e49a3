"""Start actors and the evaluator as Ray actors. Ray places and restarts them."""

from collections.abc import Callable, Sequence
from typing import Any

from ..configs.run import RunConfig
from ..runtime.errors import TroupeError
from ..runtime.processes import end_child, start_reaper
from ..runtime.xla import ROLE_ENVIRONMENT
from . import roles
from .control import EVALUATOR
from .ray_connection import connect

_SHARE_OF_HOST = 0.001  # Ray gives each node one unit of a resource named for its address


class _Role:
    def play(self, address: str, slot: str) -> None:
        roles.play_supervised(address, slot)


class RayLauncher:
    def __init__(self, address: str, slots: Sequence[str], run: RunConfig, processes: Callable[[str], int]) -> None:
        """`processes(slot)` counts the processes that have reported for a slot."""
        self._processes, self._run = processes, run
        needs = {
            slot: {"CPU": 1.0} | run.ray_resources.get("evaluator" if slot == EVALUATOR else "actor", {})
            for slot in slots
        }
        total = {name: sum(each.get(name, 0) for each in needs.values()) for each in needs.values() for name in each}
        ray, self._owns_connection = connect(run.ray_address, total["CPU"])
        self._ray = ray
        # Some processes of a private Ray would outlive a killed launcher by a minute.
        self._reaper = start_reaper() if self._owns_connection and run.ray_address is None else None
        try:
            address, place = _place(ray, address, run, total)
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
                    resources=resources | place,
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


def _place(ray: Any, address: str, run: RunConfig, total: dict[str, float]) -> tuple[str, dict[str, float]]:
    """The server's address as the roles see it, and any resource that keeps them where that address holds."""
    host, _, port = address.rpartition(":")
    is_local = host in ("localhost", "[::1]") or host.startswith("127.")
    if not is_local or (run.open_server and not run.server_address):
        if run.ray_address is None:
            _check_resources(total, ray.cluster_resources(), "Ray has", "See ray_resources.")
        return f"{ray.util.get_node_ip_address()}:{port}" if is_local else address, {}
    cure = "Give --replay an address that other hosts can reach." if run.server_address else "Add --open-server."
    if ray.util.client.ray.is_connected():
        raise TroupeError(f"through ray://, the roles run on other hosts, which must reach the Reverb server. {cure}")
    if len(hosts := {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}) > 1:
        raise TroupeError(f"this Ray cluster has {len(hosts)} hosts, which must reach the Reverb server. {cure}")
    # Hosts that join later would look for the server on their own loopback, so the roles stay on this one.
    _check_resources(
        total, ray.cluster_resources(), "this host has", f"See ray_resources, or let more hosts join. {cure}"
    )
    return address, {f"node:{hosts.pop()}": _SHARE_OF_HOST}


def _check_resources(total: dict[str, float], offered: dict[str, float], holder: str, cure: str) -> None:
    for name, amount in total.items():
        if amount > offered.get(name, 0):
            raise TroupeError(f"the roles need {amount:g} {name} in all, but {holder} {offered.get(name, 0):g}. {cure}")
