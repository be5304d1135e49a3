"""A run's replay: start or reach its back end, and fill it from a checkpoint."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from ..cluster.control import CONTROL_TABLES
from ..cluster.hosted_server import request_table
from ..configs.run import RunConfig
from ..replay.memory import MemoryTable
from ..replay.packing import Packer
from ..replay.reverb.client import Client
from ..replay.reverb.server import ITEMS, Server, ServerTable, items_table
from ..replay.reverb.table import SAVED_FOLDER, ReverbTable
from ..replay.tables import Queue, Table, Uniform
from ..runtime.errors import TroupeError
from ..runtime.seeds import Stream


class ReplayService:
    """Making one starts the server's process, if the run has its own. `open` then waits for it."""

    def __init__(self, run: RunConfig, folder: Path, run_id: str, closing: contextlib.ExitStack) -> None:
        self._run, self._run_id, self._closing = run, run_id, closing
        self._root = folder / ".reverb"  # Reverb empties this at every save, so nothing else uses it
        self.server: Server | None = None
        if run.uses_reverb and run.server_address is None:
            closing.callback(shutil.rmtree, self._root, ignore_errors=True)
            self.server = closing.enter_context(contextlib.closing(Server(is_open=run.open_server)))

    def open(
        self,
        sampling: Uniform | Queue,
        packer: Packer,
        items_per_call: int,
        saved: Any = None,
        saved_in: Path | None = None,
    ) -> Table:
        """`saved` is what the table's `save` returned, and `saved_in` the folder that it was given."""
        back_end = saved and saved["back_end"]
        if not self._run.uses_reverb:
            if back_end not in (None, "memory"):
                raise TroupeError("this run's replay is in a Reverb checkpoint, which `memory` cannot read.")
            memory = MemoryTable(sampling, packer, (self._run.seed, Stream.REPLAY))
            if saved:
                memory.restore(saved)
            return memory

        shutil.rmtree(self._root, ignore_errors=True)
        if back_end == "reverb" and self.server and saved_in:
            shutil.copytree(saved_in / SAVED_FOLDER, self._root, copy_function=_link_or_copy)
        if back_end == "memory":  # a rate limiter would block these inserts, so they go in through a checkpoint
            with contextlib.closing(self._connect(items_table(sampling), restore=False)) as client:
                with contextlib.closing(ReverbTable(client, sampling, packer, owns_server=False)) as staging:
                    staging.copy_from_memory(saved)
                client.checkpoint()
        table = items_table(sampling, items_per_call if self._run.actors else None)
        client = self._closing.enter_context(contextlib.closing(self._connect(table, restore=bool(saved))))
        if saved and isinstance(sampling, Uniform) and not client.tables()[ITEMS].size:
            print("warning: this server has none of the run's replay, so it fills anew.", file=sys.stderr)
        reverb = ReverbTable(client, sampling, packer, owns_server=self.server is not None)
        return self._closing.enter_context(contextlib.closing(reverb))

    def _connect(self, table: ServerTable, restore: bool) -> Client:
        if self.server:
            return Client(self.server.serve([table, *CONTROL_TABLES], self._root), self._run.timeout)
        return request_table(self._run, self._run_id, table, restore)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)
