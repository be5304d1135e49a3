"""Restart the servers that a run has lost, from their last checkpoint or empty, and say what went with them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...cluster.supervisor import SECONDS_THAT_CLEAR_A_RECORD
from ...configs.run import RunConfig
from ...replay.reverb.client import ServerUnreachableError
from ...replay.reverb.hosts import NOTHING_SAVED, Host
from ...replay.reverb.table import ReverbTable
from ...replay.table_specs import Uniform
from ...replay.tables import Table
from ...runtime.errors import TroupeError, warn
from ..storage.checkpoints import newest_replay

_SECONDS_BETWEEN_LOOKS = 0.1


class ServerRestarter:
    def __init__(
        self, host: Host, table: ReverbTable, run: RunConfig, checkpoints: Path, refill: Callable[[Table], object]
    ) -> None:
        self._host, self._table, self._run, self._checkpoints = host, table, run, checkpoints
        self.servers, self._refill = table.servers, refill
        self.restarts = self._in_a_row = 0
        self._restarted_at = time.monotonic()

    def restart_lost(self, held: int) -> bool:
        """Whether any server was lost, and is back. Replay `held` so many items when it was last seen whole."""
        if not (losses := self._host.losses()):
            return False
        causes = " and ".join(f"{self._host.servers.name(shard)} {how}" for shard, how in losses.items())
        if time.monotonic() - self._restarted_at > SECONDS_THAT_CLEAR_A_RECORD:
            self._in_a_row = 0
        if self._in_a_row >= self._run.max_restarts:
            raise TroupeError(f"{causes}, after {self._in_a_row} restarts in a row (max_restarts).")
        saved = None if self._table.pace.consumes else newest_replay(self._checkpoints)
        state, folder = saved or (NOTHING_SAVED, self._checkpoints)
        self._table.revive(list(losses), state, folder)
        self._refill(self._table)
        self.restarts, self._in_a_row, self._restarted_at = self.restarts + 1, self._in_a_row + 1, time.monotonic()
        is_restored = state["back_end"] not in (None, "memory")
        source = f"from checkpoint {folder.parent.name}" if is_restored else "empty"
        size = self._table.size()
        warn(f"{causes}. It goes on {source}: replay holds {size:,} items, and has lost about {max(held - size, 0):,}.")
        return True

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """A block that a lost server cuts short is left, once that server is back."""
        try:
            yield
        except ServerUnreachableError as error:
            self.recover_from(error)

    def recover_from(self, error: ServerUnreachableError) -> None:
        """For a loop that has no other watch on its servers. A call fails a moment before a death can be seen."""
        table, sampling = self._table, self._table.spec.sampling
        held = (
            min(table.inserted, sampling.capacity) if isinstance(sampling, Uniform) else table.inserted - table.sampled
        )
        deadline = time.monotonic() + self._run.timeout
        while not self.restart_lost(held):
            if time.monotonic() > deadline:
                raise error
            time.sleep(_SECONDS_BETWEEN_LOOKS)
