"""Learners and servers on nodes that Ray chooses. A Ray actor holds each one's place, and starts its process there."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..replay.reverb.server import Server, Share
from ..replay.reverb.server_tables import ServerTable
from ..runtime.errors import RoleLostError, TroupeError
from ..runtime.keys import Key
from .jobs import JobStatus, LocalJob
from .ray_cluster import RayCluster, answering
from .server_discovery import seen_from_afar


class _Holder:
    """In the Ray worker. The process dies with it."""

    def make(self, kind: Any, arguments: Sequence[Any], role: str, must_see: Path | None) -> Any:
        def make() -> None:
            if must_see and not must_see.exists():
                raise TroupeError(
                    f"Ray has placed {role} on a node that does not have {must_see}. Put --out on a file system that "
                    "the nodes share, under the same path."
                )
            self._held = kind(*arguments)

        return answering(make)

    def call(self, method: str, *arguments: Any) -> Any:
        return answering(lambda: getattr(self._held, method)(*arguments))

    def host(self) -> Any:
        from ..runtime.extras import import_extra

        return None, import_extra("ray", "ray", "--launcher ray").util.get_node_ip_address()


class _Placed:
    def __init__(self, cluster: RayCluster, role: str, title: str, **options: Any) -> None:
        self._cluster, self._title = cluster, title
        self._holder = cluster.start(_Holder, role, **options)

    @property
    def host(self) -> str:
        return self._cluster.ask(self._holder.host.remote(), self._title)

    def close(self) -> None:
        self._cluster.ray.kill(self._holder)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._cluster.ask(self._holder.call.remote(method, *arguments), self._title)


class RayJob(_Placed):
    def __init__(self, cluster: RayCluster, title: str, stays_here: bool) -> None:
        ray, options = cluster.ray, {}
        if stays_here and not ray.util.client.ray.is_connected():
            node = ray.get_runtime_context().get_node_id()
            options["scheduling_strategy"] = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                node, soft=True
            )
        super().__init__(cluster, "learner", title, **options)
        self._notes: dict[str, Any] = {}

    def start(self, module: str, orders: dict[str, Any], must_see: Path | None) -> None:
        making = self._holder.make.remote(LocalJob, (module, orders, {}, True), self._title, must_see)
        self._cluster.ask(making, self._title)

    def status(self) -> JobStatus:
        try:
            self._notes, output, end = self._call("status")
        except RoleLostError:
            output, end = "", "has lost its Ray worker"
        return JobStatus(self._notes, output, end)

    def terminate(self) -> None:
        with contextlib.suppress(RoleLostError):  # `status` says so
            self._call("terminate")


class RayServer(_Placed):
    """It saves into the run folder, as a server on the learner's own host does."""

    def __init__(self, cluster: RayCluster, key: Key | None, run_folder: Path) -> None:
        super().__init__(cluster, "server", "a Reverb server")
        arguments = (0, cluster.spans_hosts, key)
        self._making = self._holder.make.remote(Server, arguments, self._title, run_folder.absolute() / "config.yaml")

    def serve(self, tables: Sequence[ServerTable], root: Path, share: Share | None = None) -> str:
        self._cluster.ask(self._making, self._title)
        return seen_from_afar(self._call("serve", tables, root, share), self.host)

    def death(self) -> str | None:
        self._cluster.ask(self._making, self._title)
        return self._call("death")

    def restart(self) -> None:
        self._call("restart")
