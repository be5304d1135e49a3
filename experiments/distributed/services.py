"""Where a run's other processes are: its key, its fellow learners, its Ray, and its servers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...cluster.control import CONTROL_TABLES
from ...cluster.launchers import Launcher, LocalLauncher
from ...cluster.learner_group import LearnerGroup, joining
from ...cluster.ray_cluster import RayCluster, key_of
from ...cluster.ray_launcher import RayLauncher
from ...cluster.ray_placement import RayServer
from ...configs.run import RunConfig
from ...replay.reverb.hosts import Host, OwnServers
from ...replay.reverb.running_servers import RunningServers
from ...replay.reverb.server import Server, ServerProcess, server_starter
from ...runtime.errors import TroupeError
from ..storage.run_folder import RunFolder
from ..training.invocation import Invocation

_SECONDS_FOR_A_SERVER_TO_APPEAR = 600


class Services:
    """Make it before JAX first computes. `closing` ends what it starts."""

    def __init__(
        self, folder: RunFolder, run: RunConfig, config: Any, invocation: Invocation, closing: contextlib.ExitStack
    ) -> None:
        self._folder, self._run, self._invocation, self._closing = folder, run, invocation, closing
        self.starts_actors = invocation.starts_actors
        self._uses_ray = run.launcher == "ray" and self.starts_actors
        self._key = invocation.key or key_of(run)
        self.learner_group: LearnerGroup | None = None
        if run.learners > 1:
            assert invocation.rank
            self.learner_group = closing.enter_context(joining(run, config, invocation.rank, self._key))

    def start_host(self, run: RunConfig) -> Host | None:
        if run.server_addresses:
            # Roles of a distributed run start in any order. A single process expects its server to be there.
            patience = _SECONDS_FOR_A_SERVER_TO_APPEAR if run.actor_processes else run.timeout
            return RunningServers(run.server_addresses, run.timeout, self._key, patience)
        if not run.uses_reverb:
            if run.key:
                raise TroupeError("`memory` replay has no server for a key to guard. Add --replay reverb.")
            return None
        root = self._folder.handle / ".reverb"
        host = OwnServers(self._server_starter(), run.replay_shards, run.timeout, self._key, root, CONTROL_TABLES)
        return self._closing.enter_context(contextlib.closing(host))

    def launch(self, address: str, slots: Sequence[str], processes: Callable[[str], int]) -> Launcher:
        if self._uses_ray:
            return RayLauncher(self._ray, address, self._key, slots, self._run, processes)
        return LocalLauncher(address, self._key, slots, self._run.env_timeout)

    def _server_starter(self) -> Callable[[], ServerProcess]:
        if not self._uses_ray:
            return server_starter(self._run.open_server, self._key)
        if "server" in self._run.ray_resources:
            return functools.partial(RayServer, self._ray, self._key, self._folder.path)
        return functools.partial(
            Server, 0, bool(self._run.open_server or self._run.key or self._ray.spans_hosts), self._key
        )

    @functools.cached_property
    def _ray(self) -> RayCluster:
        cluster = RayCluster(self._run, self._invocation.ray_address or self._run.ray_address)
        return self._closing.enter_context(contextlib.closing(cluster))
