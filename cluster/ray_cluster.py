"""Starts a run's processes on Ray, each with the resources that `ray_resources` gives its role."""

import collections
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from ..configs.run import RunConfig
from ..replay.reverb.messages import EVALUATOR
from ..runtime.errors import RoleLostError, TroupeError, import_extra
from ..runtime.keys import Key
from ..runtime.processes import end_child, start_reaper
from ..runtime.xla.process import role_environment
from .ray_connection import connect, preferring_this_node
from .roles import play_supervised

_SECONDS_TO_BE_PLACED = 1200  # an autoscaler may have to start a node first
Held = TypeVar("Held")


class RayCluster:
    """Joins the Ray at `address`. Without one it starts a private Ray, unless the program has one already."""

    def __init__(self, run: RunConfig, address: str | None) -> None:
        self._run, total = run, collections.Counter[str]()
        counts = {"actor": run.actors, "evaluator": bool(run.eval_period)}
        counts["learner"] = run.learners * run.has_learner_processes
        counts["server"] = run.shards * ("server" in run.ray_resources)
        for role, count in counts.items():
            total.update({name: count * amount for name, amount in self._needs(role).items()})
        self.ray, self._owns_connection = connect(address, total["CPU"])
        # Some processes of a private Ray would outlive a killed launcher by a minute.
        self._reaper = start_reaper() if self._owns_connection and address is None else None
        self.own_host: str = self.ray.util.get_node_ip_address()  # a private Ray is on loopback
        for name, amount in total.items() if address is None else ():
            if amount > (has := self.ray.cluster_resources().get(name, 0)):
                self.close()
                raise TroupeError(f"the roles need {amount:g} {name} in all, but Ray has {has:g}. See ray_resources.")

    def start_role(self, address: str, slot: str, key: Key | None) -> "RayRole":
        role = "evaluator" if slot == EVALUATOR else "actor"
        variables = role_environment(any(self._needs(role).get(name) for name in ("GPU", "TPU")))
        worker = self._start_worker(role, runtime_env={"env_vars": variables})
        return RayRole(self.ray, worker, worker.play.remote(address, slot, key))

    def place(
        self, role: str, title: str, make: Callable[[str], Held], must_see: Path | None, here: bool = False
    ) -> Held:
        """Calls `make(host)` on a node that has the file `must_see`, and returns a stand-in for the result."""
        worker = self._start_worker(role, **(preferring_this_node(self.ray) if here else {}))
        return cast(Held, _Placed(self.ray, worker, worker.hold.remote(make, title, must_see), title))

    def close(self) -> None:
        if self._owns_connection:
            self.ray.shutdown()
        if self._reaper:
            end_child(self._reaper)

    def _start_worker(self, role: str, **options: Any) -> Any:
        needs = self._needs(role)
        options |= {"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU", 0), "memory": needs.pop("memory", None)}
        return self.ray.remote(_Worker).options(resources=needs, **options).remote()

    def _needs(self, role: str) -> dict[str, float]:
        return {"CPU": 1.0} | self._run.ray_resources.get(role, {})


class _Worker:
    """A Ray actor. It plays a role itself, or holds a learner's `Job` or a `Server`, whose process dies with it."""

    def play(self, address: str, slot: str, key: Key | None) -> None:
        play_supervised(address, slot, key)

    def hold(self, make: Callable[[str], Any], title: str, must_see: Path | None) -> None:
        if must_see and not must_see.exists():
            raise TroupeError(
                f"Ray has placed {title} on a node that does not have {must_see}. Put --out on a file system that "
                "the nodes share, under the same path."
            )
        self._held = make(import_extra("ray", "ray", "--launcher ray").util.get_node_ip_address())

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._held, method)(*arguments)


class RayRole:
    """An actor or the evaluator in a Ray worker. The supervisor treats it as it does a `Job`."""

    def __init__(self, ray: Any, worker: Any, playing: Any) -> None:
        self._ray, self._worker, self._playing = ray, worker, playing

    def death(self) -> str | None:
        if not self._ray.wait([self._playing], timeout=0)[0]:
            return None
        try:
            self._ray.get(self._playing)
        except self._ray.exceptions.RayError as error:
            return f"lost its Ray worker ({error})"
        return "ended early"

    def terminate(self) -> None:
        """The role ends by itself when it hears that the run is over."""

    def close(self) -> None:
        self._ray.kill(self._worker)


class _Placed:
    """Forwards each method call to the object that a worker holds. It raises `RoleLostError` if the worker has gone."""

    def __init__(self, ray: Any, worker: Any, holding: Any, title: str) -> None:
        self._ray, self._worker, self._holding, self._title = ray, worker, holding, title

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def close(self) -> None:
        self._ray.kill(self._worker)

    def _call(self, method: str, *arguments: Any) -> Any:
        errors, calls = self._ray.exceptions, [self._holding, self._worker.call.remote(method, *arguments)]
        try:
            return [self._ray.get(call, timeout=_SECONDS_TO_BE_PLACED) for call in calls][1]
        except errors.RayTaskError as error:
            raise TroupeError(str(error.cause if isinstance(error.cause, TroupeError) else error)) from None
        except errors.GetTimeoutError:
            raise TroupeError(f"{self._title} has not answered in {_SECONDS_TO_BE_PLACED} s. Has Ray room?") from None
        except errors.RayActorError:
            raise RoleLostError(f"{self._title} has lost its Ray worker.") from None


def key_of(run: RunConfig) -> Key | None:
    """Reads the run's key file. A run on Ray with servers of its own otherwise makes a key, which is never stored."""
    return Key.read(run.key) or (Key.make() if run.launcher == "ray" and not run.server_addresses else None)
