"""Starts or joins a run's other processes, here or on Ray, and restarts the servers that it loses."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...cluster import roles
from ...cluster.jobs import Job, Restarts
from ...cluster.learner_group import LearnerGroup, joining
from ...cluster.ray_cluster import RayCluster, RayRole, key_of
from ...configs.run import RunConfig
from ...replay.reverb.client import ServerUnreachableError
from ...replay.reverb.hosts import NOTHING_SAVED, Host, OwnServers, RunningServers
from ...replay.reverb.messages import TICK_SECONDS
from ...replay.reverb.server import Server, server_starter
from ...replay.reverb.table import ReverbTable
from ...replay.table_specs import Uniform
from ...replay.tables import Table
from ...runtime.addresses import is_loopback, split_address
from ...runtime.errors import TroupeError, warn
from ...runtime.xla.process import ROLE_ENVIRONMENT
from ..storage.checkpoints import newest_replay
from ..storage.run_folder import RunFolder
from ..training.invocation import Invocation

_SECONDS_FOR_A_SERVER_TO_APPEAR = 600


class Services:
    """Gives a run its fellow learners, servers and actors. Make it before JAX computes. `closing` ends them all."""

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
        host = OwnServers(self._server_starter(), run.replay_shards, run.timeout, self._key, root)
        return self._closing.enter_context(contextlib.closing(host))

    def start_role(self, address: str, slot: str) -> Job | RayRole:
        """Starts an actor or the evaluator, which finds the run at the server with this address."""
        if not self._uses_ray:
            return Job(roles.__name__, slot, {"address": address, "key": self._key and self._key.pem}, ROLE_ENVIRONMENT)
        if is_loopback(split_address(address)[0]) and not is_loopback(self._ray.own_host):
            raise TroupeError("Ray may place the roles on other hosts. Give --replay an address that those can reach.")
        return self._ray.start_role(address, slot, self._key)

    def _server_starter(self) -> Callable[[], Server]:
        run = self._run
        if not self._uses_ray:
            return server_starter(run.open_server, self._key)
        is_open = bool(run.open_server or run.key) or not is_loopback(self._ray.own_host)
        make = functools.partial(Server, 0, is_open, self._key)
        if "server" in run.ray_resources:  # it saves into the run folder, as a server on the learner's host does
            return lambda: self._ray.place("server", "a Reverb server", make, self._folder.config_file.absolute())
        return lambda: make(self._ray.own_host)

    @functools.cached_property
    def _ray(self) -> RayCluster:
        cluster = RayCluster(self._run, self._invocation.ray_address or self._run.ray_address)
        return self._closing.enter_context(contextlib.closing(cluster))


class ServerRestarter:
    """Restarts lost servers from their last checkpoint, or empty, and says what was lost with them."""

    def __init__(
        self, host: Host, table: ReverbTable, run: RunConfig, checkpoints: Path, refill: Callable[[Table], object]
    ) -> None:
        self._host, self._table, self._checkpoints, self._refill = host, table, checkpoints, refill
        self.servers, self.restarts = table.servers, 0
        self._limit, self._restarted_at = Restarts(run.max_restarts), time.monotonic()

    def restart_lost(self, held: int) -> bool:
        """Returns whether any server was lost and is now back. `held` is the size of replay when it was last whole."""
        if not (losses := self._host.losses()):
            return False
        causes = " and ".join(f"{self.servers.name(shard)} {how}" for shard, how in losses.items())
        self._limit.count(time.monotonic() - self._restarted_at, causes)
        saved = None if self._table.pace.consumes else newest_replay(self._checkpoints)
        state, folder = saved or (NOTHING_SAVED, self._checkpoints)
        self._table.revive(list(losses), state, folder)
        self._refill(self._table)
        self.restarts, self._restarted_at, size = self._limit.total, time.monotonic(), self._table.size()
        source = "empty" if state["back_end"] in (None, "memory") else f"from checkpoint {folder.parent.name}"
        warn(f"{causes}. It goes on {source}: replay holds {size:,} items, and has lost about {max(held - size, 0):,}.")
        return True

    def recover_from(self, error: ServerUnreachableError) -> None:
        """Restarts the server on which a call has failed, or raises the error. A death shows a moment after it."""
        table, sampling, deadline = self._table, self._table.spec.sampling, time.monotonic() + self.servers.timeout
        held = (
            min(table.inserted, sampling.capacity) if isinstance(sampling, Uniform) else table.inserted - table.sampled
        )
        while not self.restart_lost(held):
            if time.monotonic() > deadline:
                raise error
            time.sleep(TICK_SECONDS)
