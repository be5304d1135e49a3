"""A run's hold on Ray: the connection, and what each role asks for."""

from collections.abc import Callable
from typing import Any

from ..configs.run import RunConfig
from ..runtime.addresses import is_loopback
from ..runtime.errors import RoleLostError, TroupeError
from ..runtime.keys import Key
from ..runtime.processes import end_child, start_reaper
from ..runtime.users_code import describe
from .ray_connection import connect

_SECONDS_TO_BE_PLACED = 1200  # an autoscaler may have to start a node first


class RayCluster:
    def __init__(self, run: RunConfig, address: str | None) -> None:
        """No `address` starts a private Ray, unless the program has one already."""
        self._run = run
        counts = {"actor": run.actors, "evaluator": int(bool(run.eval_period))}
        counts |= {
            "learner": run.learners * run.has_learner_processes,
            "server": run.shards * ("server" in run.ray_resources),
        }
        self.total: dict[str, float] = {}
        for role, count in counts.items():
            for name, amount in self._needs(role).items():
                self.total[name] = self.total.get(name, 0) + count * amount
        self.ray, self._owns_connection = connect(address, self.total["CPU"])
        # Some processes of a private Ray would outlive a killed launcher by a minute.
        self._reaper = start_reaper() if self._owns_connection and address is None else None
        try:
            if address is None:
                self.check_resources("Ray has", "See ray_resources.")
        except TroupeError:
            self.close()
            raise

    @property
    def own_host(self) -> str:
        return self.ray.util.get_node_ip_address()

    @property
    def spans_hosts(self) -> bool:
        """Whether its nodes can be other hosts. A private Ray is on loopback."""
        return not is_loopback(self.own_host)

    def start(
        self, kind: type, role: str, *arguments: Any, place: dict[str, float] | None = None, **options: Any
    ) -> Any:
        """A Ray actor with the resources of this role."""
        needs = self._needs(role)
        own = {"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU", 0), "memory": needs.pop("memory", None)}
        return self.ray.remote(kind).options(resources=needs | (place or {}), **own, **options).remote(*arguments)

    def ask(self, call: Any, title: str) -> Any:
        """The result of a call that `answering` has wrapped."""
        try:
            error, result = self.ray.get(call, timeout=_SECONDS_TO_BE_PLACED)
        except self.ray.exceptions.GetTimeoutError:
            raise TroupeError(f"{title} has not answered in {_SECONDS_TO_BE_PLACED} s. Has Ray room for it?") from None
        except self.ray.exceptions.RayActorError:
            raise RoleLostError(f"{title} has lost its Ray worker.") from None
        if error:
            raise TroupeError(error)
        return result

    def check_resources(self, holder: str, cure: str) -> None:
        offered = self.ray.cluster_resources()
        for name, amount in self.total.items():
            if amount > offered.get(name, 0):
                has = offered.get(name, 0)
                raise TroupeError(f"the roles need {amount:g} {name} in all, but {holder} {has:g}. {cure}")

    def close(self) -> None:
        if self._owns_connection:
            self.ray.shutdown()
        if self._reaper:
            end_child(self._reaper)

    def _needs(self, role: str) -> dict[str, float]:
        return {"CPU": 1.0} | self._run.ray_resources.get(role, {})


def key_of(run: RunConfig) -> Key | None:
    """Its file's. A run on Ray that starts its own servers makes one otherwise, which is never stored."""
    makes_one = run.launcher == "ray" and not run.server_addresses
    return Key.read(run.key) or (Key.make() if makes_one else None)


def answering(work: Callable[[], Any]) -> tuple[str | None, Any]:
    """In a Ray actor. Ray would wrap an error's message in a traceback."""
    try:
        return None, work()
    except Exception as error:
        return describe(error), None
