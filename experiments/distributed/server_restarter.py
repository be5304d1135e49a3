"""Restarts the servers that a run has lost, from their last checkpoint or empty, and says what was lost with them."""

import time
from collections.abc import Callable
from pathlib import Path

from ...cluster.jobs import Restarts
from ...configs.run import RunConfig
from ...replay.reverb.client import ServerUnreachableError
from ...replay.reverb.hosts import NOTHING_SAVED, Host
from ...replay.reverb.messages import TICK_SECONDS
from ...replay.reverb.table import ReverbTable
from ...replay.table_specs import Uniform
from ...replay.tables import Table
from ...runtime.errors import warn
from ..storage.checkpoints import newest_replay


class ServerRestarter:
    def __init__(
        self, host: Host, table: ReverbTable, run: RunConfig, checkpoints: Path, refill: Callable[[Table], object]
    ) -> None:
        self._host, self._table, self._checkpoints, self._refill = host, table, checkpoints, refill
        self.servers, self.restarts = table.servers, 0
        self._limit, self._restarted_at = Restarts(run.max_restarts), time.monotonic()

    def restart_lost(self, held: int) -> bool:
        """Return whether any server was lost and is now back. `held` is the size of replay when it was last whole."""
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
        """Restart the server on which a call has failed, or raise the error. A death shows a moment after it."""
        table, sampling, deadline = self._table, self._table.spec.sampling, time.monotonic() + self.servers.timeout
        held = (
            min(table.inserted, sampling.capacity) if isinstance(sampling, Uniform) else table.inserted - table.sampled
        )
        while not self.restart_lost(held):
            if time.monotonic() > deadline:
                raise error
            time.sleep(TICK_SECONDS)
