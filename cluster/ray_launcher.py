"""Start actors and the evaluator as Ray actors. Ray places and restarts them."""

from collections.abc import Callable, Sequence
from typing import Any

from ..configs.run import RunConfig
from ..runtime.addresses import is_loopback, split_address
from ..runtime.errors import TroupeError
from ..runtime.keys import Key
from ..runtime.xla.process import role_environment
from . import roles
from .control import EVALUATOR
from .ray_cluster import RayCluster
from .server_discovery import seen_from_afar

_ACCELERATORS = ("GPU", "TPU")
_SHARE_OF_HOST = 0.001  # Ray gives each node one unit of a resource named for its address


class _Role:
    def play(self, address: str, slot: str, key: Key | None) -> None:
        roles.play_supervised(address, slot, key)


class RayLauncher:
    def __init__(
        self,
        cluster: RayCluster,
        address: str,
        key: Key | None,
        slots: Sequence[str],
        run: RunConfig,
        processes: Callable[[str], int],
    ) -> None:
        """`processes(slot)` counts the processes that have reported for a slot."""
        self._ray, self._processes, self._run = cluster.ray, processes, run
        address, place = _place(cluster, address, run)
        # The supervisor counts the restarts.
        options, self._actors = {"max_restarts": -1, "max_task_retries": -1}, {}
        for slot in slots:
            role = "evaluator" if slot == EVALUATOR else "actor"
            variables = role_environment(any(run.ray_resources.get(role, {}).get(name) for name in _ACCELERATORS))
            self._actors[slot] = cluster.start(_Role, role, place=place, runtime_env={"env_vars": variables}, **options)
        self._calls = {slot: actor.play.remote(address, slot, key) for slot, actor in self._actors.items()}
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


def _place(cluster: RayCluster, address: str, run: RunConfig) -> tuple[str, dict[str, float]]:
    """The server's address as the roles see it, and any resource that keeps them where that address holds."""
    ray = cluster.ray
    if not (run.server_addresses and is_loopback(split_address(address)[0])):
        return seen_from_afar(address, cluster.own_host), {}
    cure = "Give --replay an address that other hosts can reach."
    if ray.util.client.ray.is_connected():
        raise TroupeError(f"through ray://, the roles run on other hosts, which must reach the Reverb server. {cure}")
    if len(hosts := {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}) > 1:
        raise TroupeError(f"this Ray cluster has {len(hosts)} hosts, which must reach the Reverb server. {cure}")
    # Hosts that join later would look for the server on their own loopback, so the roles stay on this one.
    cluster.check_resources("this host has", f"See ray_resources, or let more hosts join. {cure}")
    return address, {f"node:{hosts.pop()}": _SHARE_OF_HOST}
